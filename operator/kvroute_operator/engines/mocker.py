"""The simulated engine."""

from kvroute_common.engines import DEFAULT_ENGINE, ENGINES, EngineFacts
from kvroute_operator.engines.base import (
    Launch,
    Launcher,
    flags,
    ranks,
    served_name,
    template_files,
    template_path,
)
from kvroute_operator.engines.sglang import BOOTSTRAP_PORT
from kvroute_operator.merge import merged_args


class Mocker(Launcher):
    image = None

    @property
    def facts(self) -> EngineFacts:
        """It is chosen by `--engine` in the mocker's arguments."""
        words = [word for each in self.spec.worker.args or () for word in each.split("=", 1)]
        named = [words[i + 1] for i, word in enumerate(words[:-1]) if word == "--engine"]
        known = (facts for facts in ENGINES.values() if facts.name in named[-1:])
        return next(known, ENGINES[DEFAULT_ENGINE])

    @property
    def tokenizer(self) -> str:
        return super().tokenizer if self.spec.model_volume else self.spec.tokenizer or "builtin"

    @property
    def loads_adapters(self) -> bool:
        """Being able to costs a mocker nothing, so even its first adapter needs no restart."""
        return ranks(self.spec) == 1 and self.facts.loads_adapters

    def _default_gpus(self) -> int:
        return 0

    def launch(self) -> Launch:
        spec, publishes = self.spec, self.facts.publishes_events
        ours = flags(
            {
                "--model": served_name(spec),
                "--host": self.at.host,
                "--port": self.at.port,
                "--tokenizer": self.tokenizer,
                "--chat-template": template_path(spec, self.at),
                "--dp-size": ranks(spec),
                "--role": self.role,
                "--events": publishes and self.at.events,
                "--events-connect": publishes,
                "--replay": publishes and self.at.replay,
                "--bootstrap-port": self.role == "prefill" and BOOTSTRAP_PORT,
                "--log-format": "json",
            }
        )
        if not self.loads_adapters:
            ours += [("--adapter", adapter.name) for adapter in spec.adapters or ()]
        return Launch(
            ["kvroute", "mocker"],
            merged_args(ours, spec.worker.args),
            {"KVROUTE_API_KEY": "$(ENGINE_API_KEY)"} if spec.worker.api_key_secret_ref else {},
            template_files(spec),
            {"bootstrap": BOOTSTRAP_PORT} if self.role == "prefill" else {},
        )
