"""A proxy on loopback, which passes requests on to one server whatever host they name."""

import selectors
import socket
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from urllib.parse import urlsplit

from tests.flaky_server import Handler, serving


class _Proxy(Handler):
    @property
    def name(self):
        """Faults can tell listings apart, since the query is part of the name."""
        return self.path

    def serve(self, fault):
        url, connection = urlsplit(self.path), HTTPConnection(*self.server.upstream)
        connection.request(self.command, f"{url.path}?{url.query}", headers=self.headers)
        with connection.getresponse() as reply:
            self.answer(reply.status, dict(reply.headers), reply.read())
        connection.close()

    def do_CONNECT(self):
        self.server.requests[self.path] += 1
        if refusals := self.server.faults.get("CONNECT"):
            return self.answer(refusals.pop(0))
        with (
            socket.create_connection(self.server.upstream) as upstream,
            selectors.DefaultSelector() as selector,
            suppress(ConnectionError),
        ):
            self.wfile.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
            selector.register(upstream, selectors.EVENT_READ, self.connection)
            selector.register(self.connection, selectors.EVENT_READ, upstream)
            while data := (ready := selector.select()[0][0]).fileobj.recv(1 << 16):
                ready.data.sendall(data)


@contextmanager
def proxying(url):
    with serving(None, _Proxy) as proxy:
        proxy.upstream = "127.0.0.1", urlsplit(url).port
        yield proxy
