"""vLLM."""

from kvroute_common.engines import VLLM, EngineFacts
from kvroute_operator.engines.base import (
    ADAPTERS_PER_BATCH,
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

NIXL_PORT = VLLM.handoff_port


class Vllm(Launcher):
    image = "vllm/vllm-openai:v0.32.0"

    @property
    def facts(self) -> EngineFacts:
        return VLLM

    def launch(self) -> Launch:
        spec, transfers = self.spec, self.role != "both"
        connector = {"kv_connector": "NixlConnector", "kv_role": "kv_both"}
        events = {"enable_kv_cache_events": True, **self._publisher()}
        ours = flags(
            {
                "--host": self.at.host,
                "--port": self.at.port,
                "--served-model-name": served_name(spec),
                "--tokenizer": spec.tokenizer,
                "--chat-template": template_path(spec, self.at),
                "--tensor-parallel-size": self.tensor_parallel,
                "--data-parallel-size": ranks(spec) > 1 and ranks(spec),
                "--enable-prefix-caching": True,
                "--enable-prompt-tokens-details": True,
                "--kv-events-config": compact(events),
                "--kv-transfer-config": transfers and compact(connector),
            }
        )
        env = {"VLLM_API_KEY": "$(ENGINE_API_KEY)"} if spec.worker.api_key_secret_ref else {}
        if transfers:
            env["VLLM_NIXL_SIDE_CHANNEL_HOST"] = "$(POD_IP)"
            env["VLLM_NIXL_SIDE_CHANNEL_PORT"] = str(NIXL_PORT)
        if self.loads_adapters:
            env["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
        adapters = self._adapters("--lora-modules", {"--max-loras": ADAPTERS_PER_BATCH})
        args = merged_args(adapters + ours, spec.worker.args)
        ports = {"nixl": NIXL_PORT} if transfers else {}
        return Launch(
            ["vllm", "serve"], [model_source(spec), *args], env, template_files(spec), ports
        )
