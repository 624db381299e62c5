"""A progress bar on standard error, which leaves standard output to the results."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import click

_REDRAWS = 200
LOGGED_STEPS = 10


@contextmanager
def progress_bar(label: str, total: int) -> Iterator[Callable[[], None]]:
    """Yields the function to call after each of `total` steps. A log gets every tenth."""
    if sys.stderr.isatty():
        steps = max(1, total // _REDRAWS)
        with click.progressbar(
            length=total, label=label, file=sys.stderr, update_min_steps=steps
        ) as bar:
            yield lambda: bar.update(1)
        return

    done = 0

    def step() -> None:
        nonlocal done
        done += 1
        if done * LOGGED_STEPS // total > (done - 1) * LOGGED_STEPS // total:
            click.echo(f" {done * 100 // total}%", nl=False, err=True)

    click.echo(f"{label}:", nl=False, err=True)
    try:
        yield step
    finally:
        click.echo(err=True)
