"""A loopback server's total rate as its clients grow in number."""

import json
import os
import subprocess
from pathlib import Path

from bench.harness.progress import note
from bench.harness.server import COMMAND, Server, make_keys

CLIENT_COUNTS = (1, 4, 256)
TOTAL_MIB = 8192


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
