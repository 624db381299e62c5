"""TensorRT-LLM."""

from kvroute_common.engines import TRTLLM, EngineFacts
from kvroute_operator.engines.base import (
    Launch,
    Launcher,
    compact,
    flags,
    model_source,
    served_name,
    template_files,
    template_path,
)
from kvroute_operator.merge import merged, merged_args
from kvroute_operator.schema.fields import Rule

TRTLLM_OPTIONS_FILE = "trtllm.yaml"


def _unsupported(path: str, condition: str = "") -> Rule:
    steps = path.split(".")
    present = [f"has(self.{'.'.join(steps[: depth + 1])})" for depth in range(len(steps))]
    used = " && ".join([*present, *filter(None, [condition])])
    return Rule(f"self.engine != 'trtllm' || !({used})", "is not supported on trtllm", f".{path}")


class Trtllm(Launcher):
    image = "nvcr.io/nvidia/tensorrt-llm/release:1.3.0"
    rules = (
        _unsupported("adapters", "size(self.adapters) > 0"),
        _unsupported("worker.apiKeySecretRef"),
        _unsupported("worker.dataParallel", "self.worker.dataParallel > 1"),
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

    @property
    def facts(self) -> EngineFacts:
        return TRTLLM

    def _options(self) -> object:
        options: dict[str, object] = {
            "kv_cache_config": {"enable_block_reuse": True, "event_buffer_max_size": 65_536},
            "enable_iter_perf_stats": True,
        }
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
        args = ["trtllm-serve", model_source(spec), *merged_args(ours, spec.worker.args)]
        return Launch([], args, files=files | template_files(spec))
