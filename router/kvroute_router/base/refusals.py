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
WAKE_TIMEOUT = Refusal(503, "no_worker_available", "No worker for this model started in time.", 10)


def unknown_model(model: str) -> Refusal:
    return Refusal(404, "model_not_found", f"The model `{model[:200]}` does not exist.")
