"""Loopback servers that count their requests and fail on demand: static files, and a relay in front of another."""

import http.client
import re
import socket
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit


class Request(NamedTuple):
    method: str
    target: str
    headers: dict
    body: bytes

    @property
    def path(self):
        return unquote(urlsplit(self.target).path)

    @property
    def query(self):
        return {name: values[0] for name, values in parse_qs(urlsplit(self.target).query).items()}


class Reply(NamedTuple):
    status: int
    body: bytes = b""
    headers: dict | None = None
    sent: int | None = None  # hang up after this many bytes of the body


RESET = Reply(0)


class Server:
    """`fault(request, answer)`, where set, replies in the server's place; `answer(request)` is the true reply."""

    def __init__(self):
        self.log, self.fault, self.delay = [], None, 0
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), _Handler, bind_and_activate=False)
        self._http.owner, self._http.request_queue_size = self, 128
        self._http.handle_error = lambda *_: None
        self._http.server_bind()
        self._http.server_activate()
        self.connections = set()
        self.url = f"http://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self._http.shutdown()
        self._http.server_close()
        for connection in list(self.connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def handle(self, request):
        time.sleep(self.delay)
        reply = self.fault(request, self.answer) if self.fault else self.answer(request)
        self.log.append((request._replace(body=b""), len(reply.body)))
        return reply

    def answer(self, request):
        raise NotImplementedError


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        self.server.owner.connections.add(self.connection)
        headers = {name.lower(): value for name, value in self.headers.items()}
        reply = self.server.owner.handle(Request(self.command, self.path, headers, self.read_body(headers)))
        if reply.status:
            self.send_response_only(reply.status)
            for name, value in ({"content-length": len(reply.body)} | (reply.headers or {})).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else reply.body[: reply.sent])
        self.close_connection = not reply.status or reply.sent is not None

    def read_body(self, headers):
        if headers.get("transfer-encoding") != "chunked":
            return self.rfile.read(int(headers.get("content-length", 0)))
        pieces = []
        while size := int(self.rfile.readline(), 16):
            pieces.append(self.rfile.read(size + 2)[:-2])
        self.rfile.readline()
        return b"".join(pieces)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve

    def log_message(self, *_):
        pass


def file_reply(request, file):
    size = file.stat().st_size
    match = re.fullmatch(r"bytes=(\d*)-(\d+)", request.headers.get("range", ""))
    if not match:
        return Reply(200, file.read_bytes())
    start, stop = (int(match[1]), min(int(match[2]) + 1, size)) if match[1] else (size - int(match[2]), size)
    if start >= size:
        return Reply(416)
    with file.open("rb") as opened:
        opened.seek(start)
        return Reply(206, opened.read(stop - start), {"content-range": f"bytes {start}-{stop - 1}/{size}"})


class StaticServer(Server):
    """Serves the files under a folder, and lists nothing."""

    def __init__(self, root):
        self.root = root
        super().__init__()

    def answer(self, request):
        file = self.root / request.path.lstrip("/")
        return file_reply(request, file) if file.is_file() else Reply(404)


class Relay(Server):
    """Passes requests on unchanged. It also serves as an HTTP proxy to that one server."""

    def __init__(self, upstream):
        self.upstream = urlsplit(upstream).netloc
        super().__init__()

    def answer(self, request):
        connection = http.client.HTTPConnection(self.upstream, timeout=60)
        try:
            headers = {
                name: value for name, value in request.headers.items() if name not in ("expect", "transfer-encoding")
            }
            connection.request(
                request.method, re.sub(r"^http://[^/]*", "", request.target), request.body or None, headers
            )
            response = connection.getresponse()
            kept = {name.lower(): value for name, value in response.getheaders() if name.lower() != "transfer-encoding"}
            return Reply(response.status, response.read(), kept)
        finally:
            connection.close()
