"""Waiting on a condition, with a message when it never holds."""

import time

POLL_SECONDS = 0.5


def wait_for(condition, what, timeout=240.0):
    """Returns the first true value of `condition`. A failed assertion in it means not yet."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            last = condition()
        except AssertionError as error:
            last = error
        else:
            if last:
                return last
        assert time.monotonic() < deadline, f"timed out waiting for {what}; last saw {last!r}"
        time.sleep(POLL_SECONDS)


def holds(condition, what, seconds):
    """For showing that something does not happen."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        assert condition(), f"no longer true: {what}"
        time.sleep(POLL_SECONDS)
