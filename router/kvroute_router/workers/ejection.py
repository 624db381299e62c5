"""Takes a failing worker out of routing, for longer each time, until a probe lets it back."""

FAILURES_TO_EJECT = 3
FIRST_EJECTION_SECONDS = 1.0
LONGEST_EJECTION_SECONDS = 30.0


class Ejection:
    def __init__(self) -> None:
        self.is_ejected = False
        self._failures = 0
        self._seconds = FIRST_EJECTION_SECONDS
        self._may_return_at = 0.0

    def on_success(self) -> None:
        self._failures = 0
        self._seconds = FIRST_EJECTION_SECONDS

    def on_failure(self, now: float) -> bool:
        """Returns whether this failure ejected the worker."""
        self._failures += 1
        if self.is_ejected or self._failures < FAILURES_TO_EJECT:
            return False
        self.is_ejected = True
        self._may_return_at = now + self._seconds
        self._seconds = min(2 * self._seconds, LONGEST_EJECTION_SECONDS)
        return True

    def on_healthy_probe(self, now: float) -> bool:
        """Returns whether the worker came back. Its next failure then ejects it again."""
        if not self.is_ejected or now < self._may_return_at:
            return False
        self.is_ejected = False
        return True
