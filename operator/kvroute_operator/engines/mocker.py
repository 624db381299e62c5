"""The simulated engine."""

from collections.abc import Iterator

from kvroute_common.engines import DEFAULT_ENGINE, ENGINES, EngineFacts
from kvroute_operator.engines.base import (
    Launch,
    Launcher,
    Sizes,
    flags,
    served_name,
    template_files,
    template_path,
)
from kvroute_operator.engines.sglang import BOOTSTRAP_PORT

# Those of the model that it simulates, Llama 3.1 8B.
KV_BYTES_PER_TOKEN = 131_072


class Mocker(Launcher):
    image = None

    @property
    def facts(self) -> EngineFacts:
        """It is chosen by `--engine` in the mocker's arguments."""
        known = (facts for facts in ENGINES.values() if facts.name == self._given("--engine"))
        return next(known, ENGINES[DEFAULT_ENGINE])

    @property
    def tokenizer(self) -> str:
        return super().tokenizer if self.spec.model_volume else self.spec.tokenizer or "builtin"

    @property
    def loads_adapters(self) -> bool:
        """Being able to costs a mocker nothing, so even its first adapter needs no restart."""
        return self.ranks == 1 and self.facts.loads_adapters

    @property
    def sizes(self) -> Sizes:
        return Sizes(data=self._count("--dp-size"))

    def _node_of(self, rank: int) -> int:
        """The leader simulates them all."""
        return 0

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        yield from self._beside_host_cache("--host-cache-tokens")

    def launch(self) -> Launch:
        spec, publishes = self.spec, self.facts.publishes_events
        host_tokens = self.host_cache_bytes * self.nodes // self.ranks // KV_BYTES_PER_TOKEN
        ours = flags(
            {
                "--model": served_name(spec),
                "--host": self.at.host,
                "--port": self.at.port,
                "--tokenizer": self.tokenizer,
                "--chat-template": template_path(spec, self.at),
                "--dp-size": self.ranks,
                "--host-cache-tokens": host_tokens or None,
                "--role": self.role,
                "--events": publishes and self.at.events,
                "--events-connect": publishes,
                "--replay": publishes and self.at.replay,
                "--bootstrap-port": self.role == "prefill" and BOOTSTRAP_PORT,
                "--log-format": "json",
            }
        )
        ours += self._joining(
            {"--master-addr": self._leader, "--master-port": self.at.meeting_port}
        )
        if not self.loads_adapters:
            ours += [("--adapter", adapter.name) for adapter in spec.adapters or ()]
        return Launch(
            ["kvroute", "mocker"],
            self._with_given(ours),
            {"KVROUTE_API_KEY": "$(ENGINE_API_KEY)"} if spec.worker.api_key_secret_ref else {},
            template_files(spec),
            {"bootstrap": BOOTSTRAP_PORT} if self.role == "prefill" else {},
        )
