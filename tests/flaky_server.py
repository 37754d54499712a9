"""An HTTP server on loopback that misbehaves when it is told to."""

import gzip
import hashlib
import threading
from collections import Counter
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, name = self.server, self.name
        with server.lock:
            server.requests[name] += 1
            server.seen.append((self.path, dict(self.headers)))
            faults = next((f for end, f in server.faults.items() if name.endswith(end)), [])
            while callable(fault := faults.pop(0) if faults else None):
                fault()
        if fault == "silent":
            server.ended.wait()
        elif isinstance(fault, int | tuple):
            self.answer(*fault if isinstance(fault, tuple) else (fault,))
        else:
            with suppress(ConnectionError):
                self.serve(fault)

    def do_HEAD(self):
        if self.server.head:
            self.serve(None)
        else:
            self.answer(403)

    @property
    def name(self):
        return unquote(urlsplit(self.path).path).lstrip("/")

    def answer(self, status, headers=(), body=b""):
        self.send_response(status)
        for header in dict(headers).items():
            self.send_header(*header)
        if "Content-Length" not in headers:
            self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def stored(self, path):
        data = path.read_bytes()
        return gzip.compress(data, mtime=0) if self.server.compress else data

    def serve(self, fault):
        server, path = self.server, self.server.root / self.name
        if not path.is_file():
            return self.answer(404)
        data = self.stored(path)
        headers = {"ETag": f'"{hashlib.sha1(data).hexdigest()}"', **server.headers}
        if server.compress:
            headers["Content-Encoding"] = "gzip"
        validators = None, headers["ETag"], headers.get("Last-Modified")
        same = not server.if_range or self.headers["If-Range"] in validators
        if ranged := server.ranges and same and "Range" in self.headers:
            first, last = self.headers["Range"].removeprefix("bytes=").split("-")
            start, stop = int(first), min(int(last or len(data)) + 1, len(data))
            if start >= len(data):
                return self.answer(416)
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(data)}"
            data = data[start:stop]
        if fault not in ("unannounced", "cut unannounced"):
            headers["Content-Length"] = len(data)
        self.send_response(206 if ranged else 200)
        for header, value in headers.items():
            if value is not None:
                self.send_header(header, value)
        self.end_headers()
        if fault == "garble":
            data = bytes(byte ^ 1 for byte in data)
        if self.command == "GET":
            whole = fault in (None, "garble", "unannounced")
            self.wfile.write(data if whole else data[: len(data) // 2])
        if fault == "stall":
            server.ended.wait()

    def log_message(self, *details):
        pass


@contextmanager
def serving(root, handler=Handler):
    """Serves a folder. Attributes of the server say how.

    `faults` maps the end of a name to what goes wrong with its next GET requests: a word, a status,
    or the arguments of `Handler.answer`. A function among them is called when its turn comes.
    `headers` are added to every file's, and None removes one. `ranges`, `if_range` and `head` say
    which of those the server supports, and `compress` whether it stores files gzip-encoded.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.root, server.url = root, f"http://127.0.0.1:{server.server_port}"
        server.faults, server.requests, server.seen, server.headers = {}, Counter(), [], {}
        server.ranges = server.if_range = server.head = True
        server.compress = False
        server.lock, server.ended = threading.Lock(), threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.ended.set()
            server.shutdown()
