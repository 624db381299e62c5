"""Whether an optional C extension runs. KVROUTE_NATIVE=0 turns them all off."""

import os
from importlib import import_module
from typing import Literal

Implementation = Literal["native", "python"]


def choose(extension: str) -> Implementation:
    if os.environ.get("KVROUTE_NATIVE", "").lower() in ("0", "false", "no", "off"):
        return "python"
    try:
        import_module(extension)
    except ImportError:
        return "python"
    return "native"
