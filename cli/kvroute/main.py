"""The `kvroute` command. A subcommand's module is imported only when it runs."""

import sys
from importlib import import_module

import click

from kvroute_common import logs
from kvroute_common.errors import UserError

# Each module has a click command named `command`.
COMMANDS = {
    "demo": ("kvroute.demo", "See what kvroute does for coding agents, with no GPU."),
    "serve": ("kvroute.serve", "Run a router and its sidecars in one process."),
    "router": ("kvroute_router.command", "Index the workers' caches and proxy requests."),
    "sidecar": ("kvroute_sidecar.command", "Publish one engine's cache and load."),
    "watch": ("kvroute_sidecar.watch_command", "Publish those of every engine found in DNS."),
    "operator": ("kvroute_operator.command", "Reconcile RoutedModels on Kubernetes."),
    "doctor": ("kvroute.doctor", "Check that an engine or router can route by cache."),
    "mocker": ("kvroute_mocker.command", "Run a simulated engine."),
    "bench": ("kvroute_bench.bench_command", "Replay a trace against an OpenAI endpoint."),
    "simulate": ("kvroute_bench.simulate_command", "Replay a trace in virtual time."),
    "calibrate": ("kvroute_bench.calibrate_command", "Measure an engine's timing, for simulate."),
}


def _configure_logs(context: click.Context, option: click.Parameter, value: str) -> None:
    context.meta[str(option.name)] = value
    logs.configure(context.meta.get("log_level", "info"), context.meta.get("log_format", "text"))
    context.call_on_close(logs.flush)


def _log_option(flag: str, choices: list[str], default: str, text: str) -> click.Option:
    return click.Option(
        [flag],
        type=click.Choice(choices, case_sensitive=False),
        default=default,
        help=text,
        expose_value=False,
        callback=_configure_logs,
    )


def load_command(name: str) -> click.Command:
    """The subcommand with the logging flags, and a KVROUTE_<FLAG> variable for every flag."""
    command: click.Command = import_module(COMMANDS[name][0]).command
    if all(parameter.name != "log_level" for parameter in command.params):
        command.params += [
            _log_option("--log-level", ["debug", "info", "warning", "error"], "info", "Log level."),
            _log_option("--log-format", ["text", "json"], "text", "Log format."),
        ]
    for parameter in command.params:
        if isinstance(parameter, click.Option):
            flag = max(parameter.opts, key=len)
            parameter.envvar = "KVROUTE_" + flag.lstrip("-").replace("-", "_").upper()
    return command


class LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return load_command(cmd_name) if cmd_name in COMMANDS else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in COMMANDS.items()])


@click.group(
    cls=LazyGroup,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "show_default": True,
        "max_content_width": 100,
    },
)
@click.version_option(package_name="kvroute")
def kvroute() -> None:
    """Send each LLM request to the engine that already holds its prefix.

    Every flag can also be set in the environment: --admin-port is KVROUTE_ADMIN_PORT.

    \b
    Examples:
      kvroute demo
      kvroute serve --worker http://127.0.0.1:8001,events=tcp://127.0.0.1:5557
    """


def main() -> None:
    try:
        kvroute(prog_name="kvroute")
    except UserError as error:
        sys.exit(f"Error: {error}")
    except ExceptionGroup as group:
        # Parts that run side by side fail as a group.
        cause: Exception | None = group.subgroup(UserError)
        while isinstance(cause, ExceptionGroup):
            cause = cause.exceptions[0]
        if cause is None:
            raise
        sys.exit(f"Error: {cause}")
