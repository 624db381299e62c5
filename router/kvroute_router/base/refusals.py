"""Why routing turns a request away."""

from typing import NamedTuple


class Refusal(NamedTuple):
    status: int
    code: str
    message: str
    retry_after_seconds: int | None = None


NO_WORKER = Refusal(503, "no_worker_available", "No worker is ready for this model.", 1)
QUEUE_FULL = Refusal(429, "queue_full", "Every worker is busy and the queue is full.", 1)
QUEUE_TIMEOUT = Refusal(429, "queue_timeout", "No worker became free in time.", 5)
# Agents try a 503 again for longer than a 429, and give up at once if told to wait for minutes.
CACHE_FULL = Refusal(
    503,
    "cache_full",
    "More conversations are active than the workers' caches hold. Send this request again, and it"
    " keeps its place in line.",
    30,
)
WAKE_TIMEOUT = Refusal(503, "no_worker_available", "No worker for this model started in time.", 10)


def unknown_model(model: str) -> Refusal:
    return Refusal(404, "model_not_found", f"The model `{model[:200]}` does not exist.")
