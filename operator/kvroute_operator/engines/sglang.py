"""SGLang."""

from kvroute_common.engines import SGLANG, EngineFacts
from kvroute_operator.engines.base import (
    Launch,
    Launcher,
    compact,
    flags,
    model_source,
    ranks,
    served_name,
    template_files,
    template_path,
)
from kvroute_operator.merge import merged_args

BOOTSTRAP_PORT = SGLANG.handoff_port


class Sglang(Launcher):
    image = "lmsysorg/sglang:v0.5.23"

    @property
    def facts(self) -> EngineFacts:
        return SGLANG

    def launch(self) -> Launch:
        spec, role = self.spec, self.role
        ours = flags(
            {
                "--model-path": model_source(spec),
                "--host": self.at.host,
                "--port": self.at.port,
                "--served-model-name": served_name(spec),
                "--tokenizer-path": spec.tokenizer,
                "--chat-template": template_path(spec, self.at),
                "--tp-size": self.tensor_parallel,
                "--dp-size": ranks(spec) > 1 and ranks(spec),
                "--api-key": spec.worker.api_key_secret_ref and "$(ENGINE_API_KEY)",
                "--enable-metrics": True,
                "--enable-cache-report": True,
                "--kv-events-config": compact(self._publisher()),
                "--disaggregation-mode": role != "both" and role,
                "--disaggregation-bootstrap-port": role == "prefill" and BOOTSTRAP_PORT,
            }
        )
        adapters = self._adapters(
            "--lora-paths", {"--lora-target-modules": self.loads_adapters and "all"}
        )
        return Launch(
            ["python3", "-m", "sglang.launch_server"],
            merged_args(adapters + ours, spec.worker.args),
            # Otherwise every health check generates a token and takes a second.
            {"SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0"},
            template_files(spec),
            {"bootstrap": BOOTSTRAP_PORT} if role == "prefill" else {},
        )
