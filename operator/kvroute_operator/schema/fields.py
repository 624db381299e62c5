"""What the spec and status classes are written with."""

from typing import NamedTuple

import msgspec


class Fields(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    """A part of a RoutedModel. Unknown fields are ignored, so a newer CRD does no harm."""


class Rule(NamedTuple):
    """A CEL rule. `field_path` is the field that a refusal names."""

    rule: str
    message: str
    field_path: str = ""


def about(description: str) -> msgspec.Meta:
    return msgspec.Meta(description=description)


def is_set(path: str) -> str:
    """In CEL, where asking for a field of an absent object is an error."""
    steps = path.split(".")
    return " && ".join(f"has(self.{'.'.join(steps[: depth + 1])})" for depth in range(len(steps)))


def rules(*checks: Rule) -> msgspec.Meta:
    listed = [
        {"rule": rule, "message": message, **({"fieldPath": path} if path else {})}
        for rule, message, path in checks
    ]
    return msgspec.Meta(extra_json_schema={"x-kubernetes-validations": listed})
