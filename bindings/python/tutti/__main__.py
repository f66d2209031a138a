"""Runs the tutti command that the package holds."""

import os
import signal
import sys

from ._library import HOME


def main() -> None:
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    command = os.path.join(HOME, "bin", "tutti")
    os.execv(command, [command, *sys.argv[1:]])


if __name__ == "__main__":
    main()
