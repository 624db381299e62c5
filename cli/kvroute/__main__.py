"""Where the `kvroute` program starts. It imports the rest only once it can be stopped."""

import os
import signal


def main() -> None:
    # The kernel drops a signal for which a container's first process has no handler, and the pod
    # would then wait out its grace period. Commands set their own once they have work to finish.
    if os.getpid() == 1:
        signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    from kvroute import main as commands

    commands.main()


if __name__ == "__main__":
    main()
