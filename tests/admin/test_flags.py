"""`kvroute router` refuses a value that cannot work, before it listens or connects."""

import pytest
from click.testing import CliRunner

from kvroute_router.command import command
from support.processes import free_port


@pytest.mark.parametrize(
    ("flag", "value", "cause"),
    [
        ("--pool", "", "--pool must be"),
        ("--pool", "p" * 5000, "--pool must be"),
        ("--policy", "fastest", "no policy 'fastest'"),
        ("--discover-dns", "localhost", "is not NAME:PORT"),
        ("--queue-seconds", "nan", "not a number"),
    ],
    ids=lambda text: text[:20],
)
def test_a_flag_that_cannot_work_is_named(flag, value, cause):
    local = ["--nats", f"127.0.0.1:{free_port()}", "--port", "0", "--admin-port", "0"]
    result = CliRunner().invoke(command, [*local, flag, value])
    assert cause in f"{result.output} {result.exception}"
