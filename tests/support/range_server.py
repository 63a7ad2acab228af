"""A file server that answers ranges, counts what it sends, and misbehaves when told to."""

import contextlib
import socket
import struct
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import unquote, urlsplit


class Request(NamedTuple):
    method: str
    path: str
    query: str
    headers: dict[str, str]  # The names are in lower case.
    body: bytes = b""


class Reply(NamedTuple):
    status: int
    body: bytes = b""
    headers: tuple[tuple[str, str], ...] = ()


def xml_error(status, code, detail=""):
    """As S3 and Cloud Storage's XML API word a refusal."""
    return Reply(status, f"<Error><Code>{code}</Code><Message>{detail}</Message></Error>".encode())


class RangeServer(ThreadingHTTPServer):
    """Serves `folder` inside a `with`. At `/BUCKET/KEY`, it also passes for a bucket's endpoint.

    `intercept(request)` gives None to serve it properly, a `Reply`, or one of these faults:
    "reset" before the reply, "cut" or "stall" in the middle of the body, a "narrow" range in place
    of the one asked for, or the "whole" file.
    """

    request_queue_size = 128

    def __init__(self, folder, latency_s=0.0, validators=("ETag", "Last-Modified"), tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.folder, self.latency_s, self.validators = folder, latency_s, validators
        self.intercept = lambda request: None
        self.requests, self.bodies = [], []  # The size of each body of a file's bytes.
        self.closing = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def forget(self):
        self.requests, self.bodies = [], []


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(OSError):  # Clients hang up on replies that they do not want.
            super().handle()

    def do_GET(self):
        url, headers = urlsplit(self.path), {k.lower(): v for k, v in self.headers.items()}
        body = self.rfile.read(int(headers.get("content-length", 0)))
        request = Request(self.command, unquote(url.path), url.query, headers, body)
        self.server.requests.append(request)
        time.sleep(self.server.latency_s)
        action = self.server.intercept(request)
        path = self.server.folder / request.path.lstrip("/")
        if isinstance(action, Reply):
            self._reply(action)
        elif action == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.close_connection = True
            self.connection.close()
        elif path.is_file():
            self._send_file(path, None if action == "whole" else headers.get("range"), action)
        else:
            self._reply(xml_error(404, "NoSuchKey"))

    do_HEAD = do_PUT = do_POST = do_GET

    def _send_file(self, path, wanted, fault):
        facts = path.stat()
        validators = {
            "ETag": f'"{facts.st_mtime_ns:x}"',
            "Last-Modified": formatdate(facts.st_mtime, usegmt=True),
            "x-goog-generation": facts.st_ino,
        }
        headers = {name: validators[name] for name in self.server.validators}
        start, stop = 0, facts.st_size
        if wanted:
            start, last = map(int, wanted.removeprefix("bytes=").split("-"))
            if start >= stop:
                return self._reply(xml_error(416, "InvalidRange"))
            stop = min(stop, (start + last) // 2 + 1 if fault == "narrow" else last + 1)
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{facts.st_size}"
        self._begin(206 if wanted else 200, stop - start, headers)
        count = (stop - start) // 2 if fault in ("cut", "stall") else stop - start
        if self.command == "GET" and count:
            self.server.bodies.append(count)
            with path.open("rb") as file:
                self.connection.sendfile(file, start, count)
        if fault == "stall":
            self.server.closing.wait()
        self.close_connection |= fault in ("cut", "stall")

    def _reply(self, reply):
        self._begin(reply.status, len(reply.body), dict(reply.headers))
        if self.command != "HEAD":
            self.wfile.write(reply.body)

    def _begin(self, status, length, headers):
        self.send_response(status)
        for name, value in {"Content-Length": length, **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()

    def log_message(self, *arguments):
        pass
