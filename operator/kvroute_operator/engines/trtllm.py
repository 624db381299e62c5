"""TensorRT-LLM."""

from collections.abc import Iterator
from types import MappingProxyType

from kvroute_common.engines import TRTLLM, EngineFacts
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
from kvroute_operator.merge import merged
from kvroute_operator.schema.fields import Rule, is_set

TRTLLM_OPTIONS_FILE = "trtllm.yaml"


def _unsupported(path: str, condition: str = "") -> Rule:
    used = " && ".join(filter(None, [is_set(path), condition]))
    return Rule(f"self.engine != 'trtllm' || !({used})", "is not supported on trtllm", f".{path}")


class Trtllm(Launcher):
    image = "nvcr.io/nvidia/tensorrt-llm/release:1.3.0"
    rules = (
        _unsupported("adapters", "size(self.adapters) > 0"),
        _unsupported("worker.apiKeySecretRef"),
        _unsupported("worker.dataParallel", "self.worker.dataParallel > 1"),
        _unsupported("worker.nodes", "self.worker.nodes > 1"),
        _unsupported("prefill.nodes", "self.prefill.nodes > 1"),
        _unsupported("prefill.dataParallel", "self.prefill.dataParallel > 1"),
        Rule(
            "self.engine == 'trtllm' || !has(self.worker.engineConfig)",
            "is only for trtllm; use args",
            ".worker.engineConfig",
        ),
        Rule(
            "self.engine == 'trtllm' || !has(self.prefill) || !has(self.prefill.engineConfig)",
            "is only for trtllm; use args",
            ".prefill.engineConfig",
        ),
    )

    aliases = MappingProxyType(
        {
            "--tensor-parallel-size": "--tp-size",
            "--pipeline-parallel-size": "--pp-size",
            "--context-parallel-size": "--cp-size",
        }
    )

    @property
    def facts(self) -> EngineFacts:
        return TRTLLM

    def _size(self, kind: str) -> int | None:
        """The options' file wins over the arguments."""
        option = (self.spec.worker.engine_config or {}).get(f"{kind}_parallel_size")
        return option if isinstance(option, int) else self._count(f"--{kind}-parallel-size")

    @property
    def sizes(self) -> Sizes:
        others = (self._size("pipeline") or 1) * (self._size("context") or 1)
        return Sizes(self._size("tensor"), None, others)

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        yield from self._beside_host_cache("--extra_llm_api_options", "--config")
        cache = (self.spec.worker.engine_config or {}).get("kv_cache_config")
        if self.host_cache_bytes and isinstance(cache, dict) and "host_cache_size" in cache:
            yield "host_cache_size in engineConfig would override hostCache: remove one of them"

    def _options(self) -> object:
        cache: dict[str, object] = {"enable_block_reuse": True, "event_buffer_max_size": 65_536}
        if self.host_cache_bytes:
            # Each GPU's process takes this much.
            cache["host_cache_size"] = self.host_cache_bytes // max(1, self.gpus)
        options: dict[str, object] = {
            "kv_cache_config": cache,
            "enable_iter_perf_stats": True,
            # Otherwise a prompt longer than one step's tokens is refused.
            "enable_chunked_prefill": True,
        }
        if self.spec.revision:
            options["revision"] = self.spec.revision
        if self.tokenizer_revision:
            options["tokenizer_revision"] = self.tokenizer_revision
        if self.role != "both":
            options["cache_transceiver_config"] = {"backend": "DEFAULT"}
        if self.role == "prefill":
            options["disable_overlap_scheduler"] = True
        return merged(options, self.spec.worker.engine_config or {})

    def launch(self) -> Launch:
        spec = self.spec
        ours = flags(
            {
                "--host": self.at.host,
                "--port": self.at.port,
                "--served_model_name": served_name(spec),
                "--tokenizer": spec.tokenizer,
                "--chat_template": template_path(spec, self.at),
                "--tp_size": self.tensor_parallel,
                "--extra_llm_api_options": f"{self.at.files_dir}/{TRTLLM_OPTIONS_FILE}",
            }
        )
        files = {TRTLLM_OPTIONS_FILE: compact(self._options())}
        # No command: the image's entrypoint sets up its library paths, then runs the arguments.
        args = ["trtllm-serve", model_source(spec), *self._with_given(ours)]
        return Launch([], args, files=files | template_files(spec))
