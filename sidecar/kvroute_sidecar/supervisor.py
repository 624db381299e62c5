"""Restarts the sidecar inside its container.

Kubernetes marks a pod unready while its native sidecar is down, though the engine still works, and
does not restart a sidecar that crashes during a drain. This process imports almost nothing, so it
adds little memory and has little to go wrong.
"""

import logging
import os
import signal
import subprocess
import sys
import time
from types import FrameType
from typing import NoReturn

from kvroute_common import logs

log = logging.getLogger(__name__)

# Set for the child, to the supervisor's process id.
SUPERVISOR_VARIABLE = "KVROUTE_SUPERVISOR_PID"
FIRST_PAUSE_SECONDS = 0.1
MAX_PAUSE_SECONDS = 2.0
STEADY_SECONDS = 10.0
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


def become_supervisor(log_format: str) -> NoReturn:
    """Replaces this process with one that runs the same command line again and again."""
    # Handlers do not outlive the exec, but a blocked signal waits for the new ones.
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    os.execv(sys.executable, [sys.executable, "-m", __name__, log_format, *sys.orig_argv[1:]])


def supervise(argv: list[str]) -> int:
    child: subprocess.Popen[bytes] | None = None
    stopping = False

    def forward(signal_number: int, frame: FrameType | None) -> None:
        nonlocal stopping
        stopping = True
        if child is not None:
            child.send_signal(signal_number)

    for signal_number in STOP_SIGNALS:
        signal.signal(signal_number, forward)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    environment = {**os.environ, SUPERVISOR_VARIABLE: str(os.getpid())}
    pause_seconds = FIRST_PAUSE_SECONDS
    while not stopping:
        started = time.monotonic()
        # In its own group, the child gets Ctrl-C once, from us, and not from the terminal too.
        child = subprocess.Popen(argv, env=environment, process_group=0)
        if stopping:
            child.terminate()
        status = child.wait()
        if stopping:
            return max(0, status)
        if time.monotonic() - started > STEADY_SECONDS:
            pause_seconds = FIRST_PAUSE_SECONDS
        log.warning("the sidecar ended with status %d; starting it again", status)
        time.sleep(pause_seconds)
        pause_seconds = min(MAX_PAUSE_SECONDS, 2 * pause_seconds)
    return 0


if __name__ == "__main__":
    logs.configure("info", sys.argv[1])
    sys.exit(supervise([sys.executable, *sys.argv[2:]]))
