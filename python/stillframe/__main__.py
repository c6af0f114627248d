"""Becomes the stillframe command, which lies in the package wherever that is installed."""

import os
import signal
import sys
from pathlib import Path


def main() -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    program = Path(__file__).with_name("stillframe")
    os.execv(program, [str(program), *sys.argv[1:]])


if __name__ == "__main__":
    main()
