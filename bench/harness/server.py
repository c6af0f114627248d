"""A real server process, and its keys."""

import json
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

COMMAND = (sys.executable, "-m", "stillframe")


class Server:
    def __init__(
        self, drive: Path, *options: str | Path, host: str = "127.0.0.1", prefix: Sequence[str] = ()
    ) -> None:
        where = ["--listen", f"{host}:0", "--drive", drive]
        self.process = subprocess.Popen(
            [*prefix, *COMMAND, "serve", "--json", *where, *options], stdout=subprocess.PIPE
        )
        self.address = json.loads(self.process.stdout.readline())["listen"]
        self.location = f"sf://{self.address}/bench"

    def peak_bytes(self) -> int:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return 1024 * int(status.partition("VmHWM:")[2].split()[0])

    def close(self) -> None:
        self.process.terminate()
        self.process.communicate()


def make_keys(directory: Path) -> Path:
    keys = directory / "keys"
    keys.touch(0o600)
    keys.write_bytes(subprocess.check_output([*COMMAND, "keygen", "bench"]))
    return keys
