"""A proxy before an S3 server, which injects faults. It signs anew whatever it passes on."""

import contextlib
import http.client
import socket
import struct
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, quote, unquote, urlencode

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.config import Config
from botocore.credentials import Credentials
from object_store import KEY, SECRET

NOT_PASSED_ON = ("host", "authorization", "x-amz-date", "x-amz-security-token", "expect")


class Reset(Exception):
    """Raised by a fault, to drop the connection with no reply."""


@dataclass
class Reply:
    status: int
    body: bytes = b""
    headers: dict = field(default_factory=dict)
    cut_at: int | None = None  # the connection is dropped after so many bytes of the body


def error(status, code, message="Injected.", more="", **headers):
    body = f"<Error><Code>{code}</Code><Message>{message}</Message>{more}</Error>"
    return Reply(status, body.encode(), {k.replace("_", "-"): v for k, v in headers.items()})


@dataclass
class Request:
    method: str
    path: str
    query: dict
    headers: dict
    body: bytes
    port: int

    @property
    def kind(self):
        if "uploadId" in self.query:
            return {"PUT": "part", "POST": "complete", "DELETE": "abort"}[self.method]
        if "uploads" in self.query:
            return "begin" if self.method == "POST" else "list uploads"
        if "list-type" in self.query:
            return "list"
        return "delete many" if "delete" in self.query else self.method.lower()

    @property
    def key(self):
        return unquote(self.path).split("/", 2)[-1]

    @property
    def scope(self):
        """The key's id, the day, the region and the service that it was signed for."""
        return self.headers["authorization"].partition("Credential=")[2].split("/")[:4]

    def forward(self):
        target = f"{self.path}?{urlencode(self.query, quote_via=quote)}".rstrip("?")
        headers = {k: v for k, v in self.headers.items() if k not in NOT_PASSED_ON}
        # As HTTPS, so that botocore leaves the body unsigned. Only the host is signed.
        signed = AWSRequest(self.method, f"https://127.0.0.1:{self.port}{target}", headers)
        signed.context["client_config"] = Config(s3={"payload_signing_enabled": False})
        S3SigV4Auth(Credentials(KEY, SECRET), "s3", "us-east-1").add_auth(signed)
        try:
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as server:
                server.request(self.method, target, self.body, dict(signed.headers))
                reply = server.getresponse()
                found = {name.lower(): value for name, value in reply.getheaders()}
                return Reply(reply.status, reply.read(), found)
        except (OSError, http.client.HTTPException) as failure:
            raise Reset from failure


def reset(request):
    raise Reset


def lose_reply(request):
    request.forward()
    raise Reset


def cut_reply(request):
    reply = request.forward()
    reply.cut_at = len(reply.body) // 2
    return reply


def fail_after_doing_it(request):
    request.forward()
    return error(500, "InternalError")


def flip_a_bit(request):
    if request.kind in ("put", "part") and request.body and ".part" not in request.key:
        request.body = bytes([request.body[0] ^ 1]) + request.body[1:]


FAULTS = {
    "throttling": lambda request: error(503, "SlowDown"),
    "too many requests": lambda request: Reply(429),
    "a gateway's page": lambda request: Reply(502, b"<html><body>Bad<br></body></html>"),
    "a conflict": lambda r: error(409, "ConditionalRequestConflict") if r.kind == "put" else None,
    "a timeout": lambda r: error(400, "RequestTimeout") if r.method == "PUT" else None,
    "an error in a 200": lambda request: error(200, "InternalError"),
    "a page in a 200": lambda request: Reply(200, b"<html>Please log in</html>"),
    "a page in a 404": lambda r: None if r.method == "HEAD" else Reply(404, b"no backend"),
    "a reset": reset,
    "a lost reply": lose_reply,
    "a cut reply": cut_reply,
    "a 500 after success": fail_after_doing_it,
    "a flipped bit": flip_a_bit,
}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        with contextlib.suppress(OSError):
            super().handle()

    def relay(self):
        proxy, size = self.server.proxy, int(self.headers.get("content-length", 0))
        path, _, query = self.path.partition("?")
        headers = {name.lower(): value for name, value in self.headers.items()}
        query = dict(parse_qsl(query, keep_blank_values=True))
        request = Request(self.command, path, query, headers, self.rfile.read(size), proxy.port)
        proxy.seen.append((request.kind, request.key))
        try:
            if len(request.body) < size:
                raise Reset
            self.answer(proxy.fault(request) or request.forward())
        except Reset:
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.close_connection = True

    def answer(self, reply):
        headers = {"date": self.date_time_string()} | reply.headers
        headers.pop("transfer-encoding", None), headers.pop("connection", None)
        if self.command != "HEAD" or "content-length" not in headers:
            headers["content-length"] = str(len(reply.body))
        self.send_response_only(reply.status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(reply.body[: reply.cut_at])
        if reply.cut_at is not None and reply.cut_at < len(reply.body):
            raise Reset

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = relay


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


class Proxy:
    """`fault` is given each request, and returns a reply or None to have it passed on."""

    def __init__(self, store, tls=None):
        self.port, self.fault, self.seen = store.port, lambda request: None, []
        self.server = _Server(("127.0.0.1", 0), _Handler)
        self.server.proxy = self
        if tls:
            self.server.socket = tls.wrap_socket(self.server.socket, server_side=True)
        self.own_port = self.server.server_port
        self.endpoint = f"http{'s' * bool(tls)}://127.0.0.1:{self.own_port}"
        self.closed = threading.Event()
        threading.Thread(target=self.server.serve_forever, args=[0.02], daemon=True).start()

    def count(self, *kinds):
        return sum(kind in kinds for kind, _ in self.seen)

    def close(self):
        self.closed.set()
        self.server.shutdown()
        self.server.server_close()
