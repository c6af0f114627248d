"""Becomes the stillframe command, which lies in the package wherever that is installed."""

import os
import signal
import sys
from pathlib import Path


def main() -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    # The command asks botocore for a bucket's keys, and that is installed where this is.
    os.environ.setdefault("STILLFRAME_PYTHON", sys.executable)
    program = Path(__file__).with_name("stillframe")
    os.execv(program, [str(program), *sys.argv[1:]])


if __name__ == "__main__":
    main()
