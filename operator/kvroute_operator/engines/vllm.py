"""vLLM."""

import re
from collections.abc import Iterator
from types import MappingProxyType

from kvroute_common.engines import VLLM, EngineFacts
from kvroute_operator.engines.base import (
    ADAPTERS_PER_BATCH,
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

NIXL_PORT = VLLM.handoff_port


def _configured(connector: str, config: object) -> dict[str, object]:
    return {"kv_connector": connector, "kv_role": "kv_both", "kv_connector_extra_config": config}


class Vllm(Launcher):
    image = "vllm/vllm-openai:v0.35.0"
    earlier_images = ("vllm/vllm-openai:v0.32.0",)
    aliases = MappingProxyType(
        {
            "-tp": "--tensor-parallel-size",
            "-pp": "--pipeline-parallel-size",
            # Its parser takes any beginning that fits only one flag.
            "--tensor-parallel": "--tensor-parallel-size",
            "--pipeline-parallel": "--pipeline-parallel-size",
            "-n": "--nnodes",
            "-dp": "--data-parallel-size",
            "-pcp": "--prefill-context-parallel-size",
            "-r": "--node-rank",
            "-asc": "--api-server-count",
        }
    )

    @property
    def facts(self) -> EngineFacts:
        return VLLM

    @property
    def sizes(self) -> Sizes:
        tensor, data, pipeline, context = (
            self._count(f"--{kind}-parallel-size")
            for kind in ("tensor", "data", "pipeline", "prefill-context")
        )
        return Sizes(tensor, data, (pipeline or 1) * (context or 1))

    @property
    def tokenizer_revision(self) -> str | None:
        return self._given("--tokenizer-revision") or super().tokenizer_revision

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        yield from self._beside_host_cache("--kv-transfer-config", "--kv-offloading-size")
        if self.role != "both" and self._given("--kv-offloading-size") is not None:
            yield "--kv-offloading-size would turn the hand-offs off: use hostCache"

    @property
    def _has_render_routes(self) -> bool:
        """An older release refuses their flag, and an image of unknown release might."""
        release = re.search(r":v(\d+)\.(\d+)\.", self.spec.worker.image or self.image)
        return release is not None and tuple(map(int, release.groups())) >= (0, 32)

    def _connector(self) -> dict[str, object] | None:
        connectors: list[dict[str, object]] = []
        if self.role != "both":
            connectors.append({"kv_connector": "NixlConnector", "kv_role": "kv_both"})
        if self.host_cache_bytes:
            # For each rank, over all its nodes. Plain events name only a chunk's last block.
            size = self.host_cache_bytes * self.nodes // self.ranks
            tier = {"cpu_bytes_to_use": size, "self_describing_kv_events": True}
            connectors.append(_configured("OffloadingConnector", tier))
        if len(connectors) > 1:
            return _configured("MultiConnector", {"connectors": connectors})
        return next(iter(connectors), None)

    def launch(self) -> Launch:
        spec, transfers = self.spec, self.role != "both"
        connector, stores = self._connector(), bool(spec.worker.store_responses)
        events = {"enable_kv_cache_events": True, **self._publisher()}
        ours = flags(
            {
                "--host": self.at.host,
                "--port": self.at.port,
                "--served-model-name": served_name(spec),
                "--tokenizer": spec.tokenizer,
                "--revision": spec.revision,
                # Another repository's tokenizer would be looked for at the model's revision.
                "--tokenizer-revision": spec.revision and not self.tokenizer_revision and "main",
                "--chat-template": template_path(spec, self.at),
                "--tensor-parallel-size": self.tensor_parallel,
                "--data-parallel-size": self.ranks > 1 and self.ranks,
                "--enable-prefix-caching": True,
                "--enable-prompt-tokens-details": True,
                "--kv-events-config": compact(events),
                "--kv-transfer-config": connector and compact(connector),
                # The router has the engine render what it cannot itself.
                "--enable-scale-out": self._has_render_routes,
                # Each API server has a store of its own.
                "--api-server-count": stores and not self.follows and 1,
                "--headless": self.follows,
            }
        )
        ours += self._joining(
            {"--master-addr": self._leader, "--master-port": self.at.meeting_port}
        )
        env = {"VLLM_API_KEY": "$(ENGINE_API_KEY)"} if spec.worker.api_key_secret_ref else {}
        if self.nodes > 1:
            env["VLLM_HOST_IP"] = "$(POD_IP)"
        if stores:
            env["VLLM_ENABLE_RESPONSES_API_STORE"] = "1"
        if transfers:
            env["VLLM_NIXL_SIDE_CHANNEL_HOST"] = "$(POD_IP)"
            env["VLLM_NIXL_SIDE_CHANNEL_PORT"] = str(NIXL_PORT)
        if self.loads_adapters:
            env["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
        adapters = self._adapters("--lora-modules", {"--max-loras": ADAPTERS_PER_BATCH})
        args = self._with_given(adapters + ours)
        if self.follows and self._given("--api-server-count"):
            # A follower refuses to have any. The last use of a flag counts.
            args += ["--api-server-count", "0"]
        ports = {"nixl": NIXL_PORT} if transfers else {}
        return Launch(
            ["vllm", "serve"], [model_source(spec), *args], env, template_files(spec), ports
        )
