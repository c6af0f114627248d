"""A loopback server, and its total rate as the clients grow in number."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from .progress import note

COMMAND = (sys.executable, "-m", "stillframe")
CLIENT_COUNTS = (1, 4, 256)
TOTAL_MIB = 8192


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


def _rates(server: Server, keys: Path, clients: int) -> dict[str, float]:
    options = ["--clients", str(clients), "--size", f"{TOTAL_MIB // clients}M"]
    output = subprocess.check_output(
        [*COMMAND, "bench", "--json", server.location, *options],
        env=os.environ | {"STILLFRAME_KEY": keys.read_text(), "STILLFRAME_TRANSPORT": "tcp"},
    )
    (row,) = json.loads(output)
    rates = {key: row[f"{key}_bytes_per_second"] for key in ("save", "restore")}
    return rates | {"memory": server.peak_bytes()}


def measure_clients(directory: Path, rounds: int) -> dict[str, dict[str, list[float]]]:
    """The counts take turns, after one round that makes the server touch its whole pool."""
    keys = make_keys(directory)
    results: dict[str, dict[str, list[float]]] = {}
    for way, options in (("encrypted", []), ("plain", ["--plain-data"])):
        server = Server(directory / "drive", "--keys", keys, *options)
        try:
            _rates(server, keys, max(CLIENT_COUNTS))
            for clients in CLIENT_COUNTS * rounds:
                for key, value in _rates(server, keys, clients).items():
                    results.setdefault(f"{clients}, {way}", {}).setdefault(key, []).append(value)
                note(f"measured {clients} clients, {way}")
        finally:
            server.close()
    return results
