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


def validations(*checks: Rule) -> list[dict[str, str]]:
    return [
        {"rule": rule, "message": message, **({"fieldPath": path} if path else {})}
        for rule, message, path in checks
    ]


def rules(*checks: Rule) -> msgspec.Meta:
    return msgspec.Meta(extra_json_schema={"x-kubernetes-validations": validations(*checks)})
