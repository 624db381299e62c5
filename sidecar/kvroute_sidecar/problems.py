"""Puts what is doubtful about a rank's events into words for the person on call."""

from kvroute_common.engines import EngineFacts
from kvroute_sidecar.config import SidecarConfig
from kvroute_sidecar.rank import Rank

REPLAY_SILENCE_SECONDS = 10.0
# One or two can be batches that were lost, or sent before the subscription was up.
MAX_REPLAYS_WITHOUT_LIVE = 3


def event_problem(
    rank: Rank, config: SidecarConfig, hint: str, healthy_since: float, now: float
) -> str:
    cache, sequencer, number = rank.cache, rank.sequencer, rank.batcher.rank
    source = config.events_of(number) or "the engine"
    if cache.wrong_rank is not None:
        return (
            f"the events from {source} are rank {cache.wrong_rank}'s and not rank "
            f"{cache.engine_rank}'s: give the sidecar the first rank's port"
        )
    if cache.undecodable:
        return (
            f"the events from {source} cannot be decoded: check the port and the engine's version"
        )
    if cache.is_often_unreadable:
        return (
            f"some events from {source} cannot be read, so their blocks may be misjudged: check "
            "the engine's version"
        )
    if follows_no_group(rank):
        return "the model has no full-attention layers, so its events do not say what is reusable"
    if rank.is_silent(now):
        sockets = "; if the engine connects instead of binding, use --events-bind"
        return (
            f"the engine computes new prompts, but no KV events come from {source}: "
            f"{hint}{sockets if config.events else ''}"
        )
    if sequencer.replays_since_live >= MAX_REPLAYS_WITHOUT_LIVE:
        return (
            f"events come only by replay, a second late, and none from {source}: check that "
            "address, and that one side binds while the other connects"
        )
    unanswered_seconds = now - max(sequencer.answered_at, healthy_since)
    waits_for_replay = sequencer.fallback is not None or not sequencer.next_seq
    if config.replay and waits_for_replay and unanswered_seconds > REPLAY_SILENCE_SECONDS:
        return (
            f"the replay socket {config.replay_of(number)} does not answer, so lost "
            f"events cannot be recovered: {hint}, with a replay_endpoint"
        )
    return ""


def not_published(config: SidecarConfig, facts: EngineFacts, rank: int, ranks: int) -> str:
    port = int(config.events_of(0).rpartition(":")[2])
    replay_port, moved = int(config.replay_of(0).rpartition(":")[2] or 0), ""
    if not replay_port or config.port_clash(ranks):
        replay_port = port + ranks
        moved = f", and set --replay-port, or existing.replayPort, to {replay_port}"
    return (
        f"nothing answers at {config.events_of(rank)}, so its cache is guessed at. For exact "
        f"routing, open that port and start {facts.title} with "
        f"{facts.events_flag(port, replay_port)}{moved}. Those events carry prompts across the "
        "network in clear"
    )


def follows_no_group(rank: Rank) -> bool:
    return (
        rank.cache.saw_other_groups and not rank.cache.layout.reach and rank.sequencer.next_seq > 0
    )
