"""SGLang."""

from collections.abc import Iterator
from types import MappingProxyType

from kvroute_common.engines import SGLANG, EngineFacts
from kvroute_operator.engines.base import (
    Launch,
    Launcher,
    Sizes,
    compact,
    flags,
    model_source,
    served_name,
    template_files,
    template_path,
)
from kvroute_operator.schema.fields import Rule

BOOTSTRAP_PORT = SGLANG.handoff_port
GIGABYTE = 10**9
# Releases before 1.0 take this beside --dp-size. Later ones refuse it, and take --attn-dp-size.
OLD_DP_ATTENTION = "--enable-dp-attention"


class Sglang(Launcher):
    image = "lmsysorg/sglang:v1.0.1"
    earlier_images = ("lmsysorg/sglang:v0.5.23",)
    rules = (
        Rule(
            "self.engine != 'sglang' || !has(self.prefill) "
            "|| !has(self.worker.storeResponses) || !self.worker.storeResponses",
            "is not supported on sglang with a prefill pool",
            ".worker.storeResponses",
        ),
    )
    aliases = MappingProxyType(
        {
            "--tp": "--tp-size",
            "--tensor-parallel-size": "--tp-size",
            "--pipeline-parallel-size": "--pp-size",
            "--tensor-parallel": "--tp-size",
            "--pp": "--pp-size",
            "--tokenizer": "--tokenizer-path",
            "--dp": "--dp-size",
            "--data-parallel-size": "--dp-size",
            "--attention-data-parallel-size": "--attn-dp-size",
            "--model": "--model-path",
        }
    )

    @property
    def facts(self) -> EngineFacts:
        return SGLANG

    @property
    def sizes(self) -> Sizes:
        data = self._count("--attn-dp-size") or self._count("--dp-size")
        return Sizes(self._count("--tp-size"), data, self._count("--pp-size") or 1)

    @property
    def _has_dp_attention(self) -> bool:
        """The ranks then lie inside the tensor-parallel group, and are not copies of it."""
        asked = (
            self._given(OLD_DP_ATTENTION) is not None or (self._count("--attn-dp-size") or 1) > 1
        )
        # Copies cannot be on several nodes.
        return asked or (self.nodes > 1 and self.ranks > 1)

    def _node_of(self, rank: int) -> int:
        """Only the first pipeline stage publishes, and it takes whole nodes."""
        return rank * max(1, self.nodes // self.sizes.others) // self.ranks

    @property
    def _is_old_form(self) -> bool:
        return None not in (self._given(OLD_DP_ATTENTION), self._given("--dp-size"))

    @property
    def _gpus_per_tensor_rank(self) -> int:
        return self.sizes.others if self._has_dp_attention else super()._gpus_per_tensor_rank

    @property
    def _least_tensor_parallel(self) -> int:
        return self.ranks if self._has_dp_attention else 1

    @property
    def host_cache_bytes(self) -> int:
        """A decode worker keeps no prefix cache, and refuses a tier behind it."""
        return 0 if self.role == "decode" else super().host_cache_bytes

    @property
    def _host_gigabytes(self) -> int:
        """Each GPU's process takes this many."""
        return self.host_cache_bytes // (self.gpus or self.ranks) // GIGABYTE

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        yield from self._beside_host_cache("--hicache-size", "--hicache-ratio")
        if self._is_old_form and not self.spec.worker.image:
            yield f"{self.image} has no {OLD_DP_ATTENTION}: set dataParallel in place of --dp-size"
        if self.nodes > 1 and (self._count("--dp-size") or 1) > 1 and not self._is_old_form:
            yield "--dp-size cannot span nodes: set dataParallel in its place"
        if self.host_cache_bytes and not self._host_gigabytes:
            yield "hostCache must be at least 1G for each GPU"
        if self.tensor_parallel % self._least_tensor_parallel:
            yield f"{self.ranks} ranks do not divide tensor parallelism of {self.tensor_parallel}"

    def launch(self) -> Launch:
        spec, role = self.spec, self.role
        ranks_flag = "--attn-dp-size" if self._has_dp_attention else "--dp-size"
        ours = flags(
            {
                "--model-path": model_source(spec),
                "--host": self.at.host,
                "--port": self.at.port,
                "--served-model-name": served_name(spec),
                "--tokenizer-path": spec.tokenizer,
                "--chat-template": template_path(spec, self.at),
                "--tp-size": self.tensor_parallel,
                ranks_flag: self.ranks > 1 and not self.sizes.data and self.ranks,
                "--revision": spec.revision,
                "--enable-hierarchical-cache": self.host_cache_bytes > 0,
                "--hicache-size": self._host_gigabytes or None,
                "--enable-response-store": spec.worker.store_responses,
                "--api-key": spec.worker.api_key_secret_ref and "$(ENGINE_API_KEY)",
                "--enable-metrics": True,
                "--enable-cache-report": True,
                "--kv-events-config": compact(self._publisher()),
                "--disaggregation-mode": role != "both" and role,
                "--disaggregation-bootstrap-port": role == "prefill" and BOOTSTRAP_PORT,
            }
        )
        ours += self._joining({"--dist-init-addr": f"{self._leader}:{self.at.meeting_port}"})
        # Otherwise every health check generates a token and takes a second.
        env = {"SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0"}
        if self.nodes > 1:
            env["SGLANG_HOST_IP"] = "$(POD_IP)"
        adapters = self._adapters(
            "--lora-paths", {"--lora-target-modules": self.loads_adapters and "all"}
        )
        args = self._with_given(adapters + ours)
        return Launch(
            ["python3", "-m", "sglang.launch_server"],
            [each for each in args if each != OLD_DP_ATTENTION or self._is_old_form],
            env,
            template_files(spec),
            {"bootstrap": BOOTSTRAP_PORT} if role == "prefill" else {},
        )
