import socket
import subprocess
import sys

import pytest
from click.testing import CliRunner

from kvroute.main import COMMANDS, kvroute, load_command


def run(*arguments):
    command = [sys.executable, "-m", "kvroute", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_examples_and_explains_every_flag(name):
    assert "Example" in CliRunner().invoke(kvroute, [name, "--help"]).output
    flags = [each for each in load_command(name).params if each.param_type_name == "option"]
    assert [flag.name for flag in flags if not flag.help and not flag.hidden] == []


def test_a_flag_can_come_from_the_environment():
    result = CliRunner().invoke(kvroute, ["router"], env={"KVROUTE_ADMIN_PORT": "many"})
    assert "--admin-port" in result.output
    assert result.exit_code == 2


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("router --policy nope", "no policy 'nope'"),
        ("router --discover-dns workers", "not NAME:PORT"),
        ("router --admin-port 0 --tokenizer ./missing", "missing"),
        ("mocker --host 127.0..1", "cannot listen on 127.0..1"),
        ("serve --worker 127.0.0.1:1", "http://HOST:PORT"),
        ("serve --worker http://127.0.0.1:1,event=x", "a key of events"),
        ("serve --worker http://127.0.0.1:1 --worker http://127.0.0.1:1/", "given twice"),
        ("serve --worker http://127.0.0.1:1 --worker http://127.0.0.1:1/v1", "given twice"),
        (
            "serve --worker http://127.0.0.1:1,events=tcp://127.0.0.1:3"
            " --worker http://127.0.0.1:2,events=tcp://127.0.0.1:3",
            "tcp://127.0.0.1:3 is given twice",
        ),
    ],
)
def test_a_mistake_is_named_without_a_traceback(arguments, cause):
    result = run(*arguments.split())
    assert result.returncode != 0
    assert cause in result.stderr
    assert "Traceback" not in result.stderr


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = run("demo", "--port", port, "--admin-port", 0)
    assert f"cannot listen on 127.0.0.1:{port}" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("name", "unwanted"),
    [("sidecar", "numpy kvroute_router kopf"), ("router", "kopf kubernetes zmq kvroute_sidecar")],
)
def test_a_command_imports_only_what_it_runs(name, unwanted):
    script = f"import sys, kvroute.main as m; m.load_command({name!r}); print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert set(unwanted.split()).isdisjoint(imported)
