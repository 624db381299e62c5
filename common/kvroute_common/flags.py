"""Types of command-line values that several commands take."""

import math
from typing import Any

import click

PORT = click.IntRange(0, 65535)


class Number(click.FloatRange):
    """A range that also refuses NaN, which compares false with both of its ends."""

    name = "number"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = super().convert(value, param, ctx)
        if math.isnan(number):
            self.fail(f"{value} is not a number.", param, ctx)
        return number


class Seconds(Number):
    name = "seconds"
