"""Takes back what a part has set up on the machine, even if the part is killed."""

import contextlib
import subprocess
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def undone_by(*command: str | Path) -> Iterator[None]:
    """The command runs when this block or this process ends, since either closes its input."""
    waiting = ["sh", "-c", 'read -r _; exec "$@"', "sh", *command]
    with subprocess.Popen(waiting, stdin=subprocess.PIPE, start_new_session=True) as undoer:
        yield
    if undoer.returncode:
        raise subprocess.CalledProcessError(undoer.returncode, command)
