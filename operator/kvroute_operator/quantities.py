"""Kubernetes's quantities, such as 200Gi. The client's own parser takes seconds to import."""

import math

MIB, GIB = 2**20, 2**30
_UNITS = {
    **{f"{letter}i": 1024.0**power for power, letter in enumerate("KMGTPE", 1)},
    **{letter: 1000.0**power for power, letter in enumerate("kMGTPE", 1)},
    **{letter: 1000.0**-power for power, letter in enumerate("mun", 1)},
}


def amount(quantity: object) -> float:
    """0 for what is not a quantity: the API server refuses that with a better message."""
    text = str(quantity)
    unit = next((unit for unit in _UNITS if text.endswith(unit)), "")
    try:
        value = float(text.removesuffix(unit)) * _UNITS.get(unit, 1)
    except ValueError:
        return 0
    return min(value, 2.0**63) if not math.isnan(value) else 0


def memory(size_bytes: float) -> str:
    """Rounded up, in the form that the API server stores."""
    mebibytes = math.ceil(size_bytes / MIB)
    return f"{mebibytes}Mi" if mebibytes % 1024 else f"{mebibytes // 1024}Gi"
