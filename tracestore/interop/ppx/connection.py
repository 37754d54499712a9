"""Connects to a simulator's ZeroMQ socket, and notices when the simulator has gone."""

from __future__ import annotations

from collections.abc import Callable

import zmq
from zmq.utils.monitor import recv_monitor_message

_POLL_MILLISECONDS = 20


class Connection:
    """Sends requests and waits for replies, but unlike a plain REQ socket never waits for ever.

    Args:
        address: The ZeroMQ address that the simulator serves.
        waiting: A function that is called many times a second while a reply is late. It can raise
            to stop the wait.
    """

    def __init__(self, address: str, waiting: Callable[[], None]) -> None:
        self._waiting, self._was_connected, self._is_lost = waiting, False, False
        self._context = zmq.Context()  # The global context wouldn't work after a fork.
        self._socket = self._context.socket(zmq.REQ)
        self._socket.rcvtimeo = self._socket.reconnect_ivl = _POLL_MILLISECONDS
        # A machine that has gone down doesn't close its connections.
        self._socket.tcp_keepalive, self._socket.tcp_keepalive_cnt = 1, 6
        self._socket.tcp_keepalive_idle = self._socket.tcp_keepalive_intvl = 10
        self._events = self._socket.get_monitor_socket(zmq.EVENT_CONNECTED | zmq.EVENT_DISCONNECTED)
        self._socket.connect(address)

    def send(self, request: bytes) -> None:
        self._socket.send(request)

    def receive(self) -> bytes:
        """Returns the reply. Raises ConnectionError if the simulator has closed its end."""
        while True:
            was_lost = self._is_lost  # A last reply may have arrived just before the loss.
            try:
                return self._socket.recv()
            except zmq.Again:
                if was_lost:
                    raise ConnectionError("the simulator has closed the connection") from None
            if not self.is_lost():
                self._waiting()

    def was_connected(self) -> bool:
        self._read_events()
        return self._was_connected

    def is_lost(self) -> bool:
        self._read_events()
        return self._is_lost

    def close(self) -> None:
        self._context.destroy(linger=0)

    def _read_events(self) -> None:
        while self._events.poll(0):
            self._was_connected = True
            self._is_lost |= recv_monitor_message(self._events)["event"] == zmq.EVENT_DISCONNECTED
