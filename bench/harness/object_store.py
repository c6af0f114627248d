"""A real MinIO on loopback, and a relay that makes it as slow to each connection as S3 is."""

import contextlib
import fcntl
import multiprocessing
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path

KEY, SECRET, BUCKET = "benchmark", "benchmark-secret", "bench"
PIECE_BYTES = 2**20


@contextlib.contextmanager
def minio(directory: Path) -> Iterator[int]:
    """Gives its port, and has this process use it and nothing else."""
    program = shutil.which("minio", path=f"{sys.prefix}/minio/bin:{os.environ['PATH']}")
    if not program:
        raise ModuleNotFoundError(name="MinIO")
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(
        AWS_ACCESS_KEY_ID=KEY,
        AWS_SECRET_ACCESS_KEY=SECRET,
        AWS_DEFAULT_REGION="us-east-1",
        AWS_CONFIG_FILE=str(directory / "none"),
        AWS_EC2_METADATA_DISABLED="true",
    )
    quiet = dict.fromkeys(("MINIO_UPDATE", "MINIO_CALLHOME_ENABLE", "MINIO_BROWSER"), "off")
    # Deleted objects would otherwise be cleared away in the middle of a later measurement.
    own = {
        "MINIO_ROOT_USER": KEY,
        "MINIO_ROOT_PASSWORD": SECRET,
        "MINIO_API_DELETE_CLEANUP_INTERVAL": "1s",
    }
    (directory / "minio" / BUCKET).mkdir(parents=True)
    words = [program, "server", "--quiet", "--address", f"127.0.0.1:{port}", directory / "minio"]
    with subprocess.Popen(words, env=os.environ | quiet | own) as server:
        try:
            while not _is_ready(port):
                assert server.poll() is None, "MinIO did not start"
                time.sleep(0.1)
            yield port
        finally:
            server.kill()


def _is_ready(port: int) -> bool:
    with contextlib.suppress(OSError):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        return direct.open(f"http://127.0.0.1:{port}/minio/health/cluster").status == 200
    return False


class _Connection:
    def __init__(self, delay: float, rate: float) -> None:
        self.delay, self.rate, self.answered = delay, rate, True

    def pump(self, source: socket.socket, sink: socket.socket, to_server: bool) -> None:
        """The kernel moves the bytes, since the relay shares its cores with what it measures."""
        outlet, inlet = os.pipe()
        fcntl.fcntl(inlet, fcntl.F_SETPIPE_SZ, PIECE_BYTES)
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        free_at = 0.0
        with contextlib.suppress(OSError):
            while size := os.splice(source.fileno(), inlet, PIECE_BYTES):
                now = time.monotonic()
                # A connection saves up nothing while it is idle, beyond the time of one piece.
                free_at = max(free_at, now - PIECE_BYTES / self.rate)
                if to_server and self.answered:
                    free_at = now + self.delay
                if not to_server and not self.answered:
                    free_at = now
                self.answered = not to_server
                free_at += size / self.rate
                time.sleep(max(0, free_at - now))
                while size:
                    size -= os.splice(outlet, sink.fileno(), size)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
        os.close(outlet), os.close(inlet)

    def relay(self, client: socket.socket, port: int) -> None:
        with client, socket.create_connection(("127.0.0.1", port)) as server:
            replies = threading.Thread(target=self.pump, args=[server, client, False])
            replies.start()
            self.pump(client, server, True)
            replies.join()


def _accept(listener: socket.socket, port: int, delay: float, rate: float) -> None:
    while True:
        client, _ = listener.accept()
        threading.Thread(target=_Connection(delay, rate).relay, args=[client, port]).start()


@contextlib.contextmanager
def slowed(port: int, delay: float, rate: float) -> Iterator[int]:
    """Gives a port that adds `delay` to each request, and holds each connection to `rate`."""
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        relay = multiprocessing.get_context("fork").Process(
            target=_accept, args=[listener, port, delay, rate]
        )
        relay.start()
        try:
            yield listener.getsockname()[1]
        finally:
            relay.kill()
