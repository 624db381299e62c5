"""The error that commands show without a traceback, and the wording of its cause."""

import os


class UserError(Exception):
    """Something the user can put right. The message names the cause."""


def system_cause(error: Exception) -> str | None:
    """The system's own words for a failed call. A failed name lookup has none."""
    number = getattr(error, "errno", None) or 0
    return os.strerror(number) if number > 0 else None
