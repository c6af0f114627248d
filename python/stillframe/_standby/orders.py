"""What a process is told in STILLFRAME_STANDBY, and its ways back to the supervisor."""

from __future__ import annotations

import marshal
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

VARIABLE = "STILLFRAME_STANDBY"
COMMAND = -1  # the `worker` of the process that the supervisor started
_FOLDER = os.path.dirname(__file__)
_NOTE_BYTES = 512
_HEADER_BYTES = 16


def _header_of(record: bytes) -> bytes:
    """Its length and a hash. This is the one hash that needs no import."""
    digest: bytes = sys.modules["_imp"].source_hash(0, record)
    return len(record).to_bytes(8, "little") + digest


class Orders:
    """Taking them leaves the environment as it would be with no standby."""

    def __init__(self) -> None:
        *numbers, self.why_limited = (os.environ.pop(VARIABLE) + " ").split(" ", 9)
        self.supervisor, self.parent, self._records, self._notes = map(int, numbers[:4])
        # The pipe to wait on, or 0; a bit for each signal that is blocked until then.
        self.wake, self.held, had_path = map(int, numbers[4:7])
        # torchrun's local rank; how many imports may be made early, or -1 for all.
        self.worker, self.limit = map(int, numbers[7:])
        self.why_limited = self.why_limited.strip()
        os.environ["PYTHONPATH"] = (
            os.environ["PYTHONPATH"].replace(_FOLDER, "", 1).removeprefix(":")
        )
        if not had_path and not os.environ["PYTHONPATH"]:
            del os.environ["PYTHONPATH"]
        self.environment, self.directory, self.pid = dict(os.environ), os.getcwd(), os.getpid()

    def passed_on(self, environment: dict[str, str], worker: int, wake: int = 0) -> dict[str, str]:
        """The environment for one of torchrun's workers."""
        return self._into(environment, self.pid, wake, worker, -1, "")

    def start_again(self, limit: int = -1, why: str = "") -> NoReturn:
        """Replaces this process by a new interpreter, which is parked if this one is."""
        os.chdir(self.directory)
        environment = self._into(self.environment, self.parent, self.wake, self.worker, limit, why)
        os.execve(sys.executable, sys.orig_argv, environment)

    def _into(
        self, environment: dict[str, str], parent: int, wake: int, worker: int, limit: int, why: str
    ) -> dict[str, str]:
        path = environment.get("PYTHONPATH")
        words = (
            self.supervisor,
            parent,
            self._records,
            self._notes,
            wake,
            self.held,
            int(path is not None),
            worker,
            limit,
            why,
        )
        ours = {
            VARIABLE: " ".join(map(str, words)),
            "PYTHONPATH": f"{_FOLDER}:{path}" if path else _FOLDER,
        }
        return environment | ours

    def _append(self, descriptor: int, data: bytes) -> None:
        """In one write, since the machine's other processes append too. It never fails the job."""
        try:
            own = os.open(
                f"/proc/{self.supervisor}/fd/{descriptor}",
                os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK,
            )
            try:
                os.write(own, data)
            finally:
                os.close(own)
        except OSError:
            pass

    def note(self, text: str) -> None:
        """For the supervisor's log."""
        self._append(self._notes, os.fsencode(text)[: _NOTE_BYTES - 1].ljust(_NOTE_BYTES, b"\0"))

    def write_record(self, key: Any, record: Any) -> None:
        data = marshal.dumps((key, marshal.dumps(record)))
        self._append(self._records, _header_of(data) + data)

    def read_records(self) -> dict[Any, bytes]:
        """The latest under each key, still marshalled.

        They end at one that a kill has cut short, since marshal is not safe on damaged bytes.
        """
        with open(f"/proc/{self.supervisor}/fd/{self._records}", "rb") as file:
            written = file.read()
        found: dict[Any, bytes] = {}
        end = 0
        while True:
            start = end + _HEADER_BYTES
            header = written[end:start]
            end = start + int.from_bytes(header[:8], "little")
            if header != _header_of(written[start:end]):
                return found
            key, found[key] = marshal.loads(written[start:end])
