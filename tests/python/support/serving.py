"""A real server process. It needs only the standard library, so tests/rdma uses it too."""

import http.client
import json
import signal
import socket
import subprocess
import time
import weakref
from pathlib import Path

ALICE = "alice:" + "a1" * 32
BOB = "bob:" + "b2" * 32


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result


class Server:
    """It keeps its ports from one start to the next."""

    def __init__(
        self, command, directory, *options, host="127.0.0.1", keys=None, prefix=(), drive=None
    ):
        self.directory, self.drive = Path(directory), Path(drive or f"{directory}/drive")
        self.command = [*prefix, command, "serve", "--json", "--drive", self.drive, *options]
        self.addresses = {"listen": self._hold_port(host), "metrics": self._hold_port("127.0.0.1")}
        if keys:
            path = self.directory / "keys"
            path.write_text("".join(line.replace(":", " ") + "\n" for line in keys))
            path.chmod(0o600)
            self.command += ["--keys", path]
        self.start()

    def _hold_port(self, host):
        """The server may listen on it, but while that is down the kernel gives it to nobody."""
        holder = socket.socket()
        weakref.finalize(self, holder.close)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((host, 0))
        return f"{host}:{holder.getsockname()[1]}"

    def start(self):
        where = ["--listen", self.addresses["listen"], "--metrics", self.addresses["metrics"]]
        with open(self.directory / "server.log", "a") as log:
            self.process = subprocess.Popen(
                [*self.command, *where], stdout=subprocess.PIPE, stderr=log
            )
        with self.process.stdout as output:
            line = output.readline()
        assert line, self.log()
        self.addresses = json.loads(line)

    def url(self, run="run"):
        return f"sf://{self.addresses['listen']}/{run}"

    def log(self):
        return (self.directory / "server.log").read_text()

    def stop(self, number=signal.SIGKILL):
        self.process.send_signal(number)
        return self.process.wait(timeout=120)

    def get(self, path):
        connection = http.client.HTTPConnection(self.addresses["metrics"], timeout=60)
        try:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read().decode()
        finally:
            connection.close()

    def metric(self, name, *labels):
        """The sum of its lines that have all of `labels`, such as 'kind="key"'."""
        lines = (line.rpartition(" ") for line in self.get("/metrics")[1].split("\n"))
        return sum(
            float(value)
            for series, _, value in lines
            if series.partition("{")[0] == f"stillframe_{name}"
            and all(label in series for label in labels)
        )

    def peak_memory(self):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return 1024 * int(status.partition("VmHWM:")[2].split()[0])

    def assert_nothing_is_held(self):
        held = ("slots_in_use", "slots_awaited", "sessions", "connections")
        eventually(lambda: not any(map(self.metric, held)))
