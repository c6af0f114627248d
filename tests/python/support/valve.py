"""A relay to a server that holds a snapshot up in mid-transfer, however small and fast it is."""

import contextlib
import socket
import threading


class Valve:
    """Once `passing` bytes have gone to the server, or come from it, the rest wait for open()."""

    def __init__(self, server, passing, *, from_server=False):
        host, _, port = server.addresses["listen"].rpartition(":")
        self.target, self.passing = (host, int(port)), passing
        self.from_server = from_server
        self.opened, self.holding = threading.Event(), threading.Event()
        self.clients, self.hang_ups = set(), 0  # the second is how many are yet to be turned away
        self.listener = socket.create_server((host, 0))
        self.url = f"sf://{host}:{self.listener.getsockname()[1]}/run"
        threading.Thread(target=self._accept, daemon=True).start()

    def open(self):
        self.opened.set()

    def cut(self):
        """Drops the connections that there are."""
        for client in list(self.clients):
            with contextlib.suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)

    def close(self):
        self.open()
        self.listener.shutdown(socket.SHUT_RDWR)
        self.listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self.listener.accept()
                if self.hang_ups > 0:
                    self.hang_ups -= 1
                    client.close()
                    continue
                threading.Thread(target=self._relay, args=[client], daemon=True).start()

    def _relay(self, client):
        with client, contextlib.suppress(OSError), socket.create_connection(self.target) as server:
            replies = threading.Thread(target=self._pump, args=[server, client, False], daemon=True)
            self.clients.add(client)
            replies.start()
            self._pump(client, server, True)
            replies.join()
        self.clients.discard(client)

    def _pump(self, source, sink, to_server):
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(2**18):
                if to_server != self.from_server:
                    self.passing -= len(data)
                    if self.passing < 0:
                        self.holding.set()
                        self.opened.wait()
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
