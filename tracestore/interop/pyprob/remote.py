"""Runs a pyprob.RemoteModel over a connection that notices when its simulator has died."""

from __future__ import annotations

import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pyprob.remote import ModelServer

from tracestore.interop.ppx.connection import Connection
from tracestore.simulate.model.programs import ProgramError, UnreachableError

#: A simulator that was started together with the job has this long to open its socket.
_CONNECT_SECONDS = 20


class _Requester:
    """Implements the methods that pyprob's client calls on its socket."""

    def __init__(self, address: str) -> None:
        self._address, self._deadline = address, time.monotonic() + _CONNECT_SECONDS
        self.connection = Connection(address, self._require_listener)
        self.close = self.connection.close

    def send_request(self, request: bytes) -> None:
        self.connection.send(request)

    def receive_reply(self) -> bytes:
        try:
            return self.connection.receive()
        except ConnectionError:
            raise ProgramError(f"lost its simulator at {self._address}, which has died") from None

    def _require_listener(self) -> None:
        if time.monotonic() > self._deadline and not self.connection.was_connected():
            raise UnreachableError(
                f"no simulator is listening at {self._address}. Start it, or let "
                "tracestore.interop.ppx.Simulator do that"
            )


class _Client(ModelServer):
    """Replaces pyprob's client, whose constructor would wait for ever for a dead simulator."""

    def __init__(self, address: str) -> None:
        self._requester = self.requester = _Requester(address)
        self.system_name, self.model_name = self._handshake()


_clients: weakref.WeakKeyDictionary[Any, _Client] = weakref.WeakKeyDictionary()


@contextmanager
def connected(model: Any) -> Iterator[None]:
    """Gives a RemoteModel a connection for one run. After an error, the next run gets a new one."""
    client = _clients.pop(model, None)
    if client is None or client.requester.connection.is_lost():
        client = _Client(model._server_address)
    own, model._model_server = model._model_server, client
    try:
        yield
    finally:
        model._model_server = own
    _clients[model] = client
