"""An HTTP server on loopback that misbehaves when it is told to."""

import threading
from collections import Counter
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, name = self.server, urlsplit(self.path).path.lstrip("/")
        with server.lock:
            server.requests[name] += 1
            server.seen.append((self.path, dict(self.headers)))
            faults = next((f for end, f in server.faults.items() if name.endswith(end)), [])
            fault = faults.pop(0) if faults else None
        if fault == "silent":
            server.ended.wait()
        elif isinstance(fault, int) or not (server.root / name).is_file():
            self.send_error(fault or 404)
        else:
            with suppress(ConnectionError):
                self._reply((server.root / name).read_bytes(), fault)

    def _reply(self, data, fault):
        ranged = self.server.ranges and "Range" in self.headers
        if ranged:
            data = data[int(self.headers["Range"][len("bytes=") : -1]) :]
        self.send_response(206 if ranged else 200)
        if fault != "cut unannounced":
            self.send_header("Content-Length", len(data))
        self.end_headers()
        if fault == "garble":
            data = bytes(byte ^ 1 for byte in data)
        self.wfile.write(data if fault in (None, "garble") else data[: len(data) // 2])
        if fault == "stall":
            self.server.ended.wait()

    def log_message(self, *details):
        pass


@contextmanager
def serving(root):
    """`server.faults` maps the end of a name to what goes wrong with its next requests."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.root, server.url = root, f"http://127.0.0.1:{server.server_port}"
        server.faults, server.requests, server.seen, server.ranges = {}, Counter(), [], True
        server.lock, server.ended = threading.Lock(), threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.ended.set()
            server.shutdown()
