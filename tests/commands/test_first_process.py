"""As a container's first process, which gets no default action for a signal."""

import os
import signal
import subprocess
import sys

import pytest

from support.processes import free_port

# The process signals itself at a chosen moment, so no timing is involved.
SCRIPT = """
import os, runpy, signal, sys
os.getpid, pid = (lambda: 1), os.getpid()
signal.signal(signal.SIGTERM, signal.SIG_IGN)
def audit(event, arguments):
    if event == os.environ["EVENT"] and os.environ["WHAT"] in str(arguments[:2]):
        os.kill(pid, signal.SIGTERM)
sys.addaudithook(audit)
runpy.run_module("kvroute", run_name="__main__")
"""


def test_a_signal_during_the_first_imports_stops_it():
    argv = [sys.executable, "-c", SCRIPT, "mocker", "--port", str(free_port())]
    environment = os.environ | {"EVENT": "import", "WHAT": "click"}
    assert subprocess.run(argv, env=environment, timeout=60).returncode == 0


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_while_the_sidecar_becomes_its_supervisor_stops_it(stop):
    script = f"""
import os, sys
from kvroute_sidecar.supervisor import become_supervisor
sys.addaudithook(lambda event, _: event == "os.exec" and os.kill(os.getpid(), {int(stop)}))
sys.orig_argv[1:] = ["-c", "import time; time.sleep(600)"]
become_supervisor("text")
"""
    assert subprocess.run([sys.executable, "-c", script], timeout=60).returncode == 0
