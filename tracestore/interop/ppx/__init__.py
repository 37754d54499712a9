"""Runs simulators that are separate programs and speak PPX, the protocol of pyprob."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tracestore.interop.optional import require

if TYPE_CHECKING:
    from tracestore.interop.ppx.simulator import Simulator

__all__ = ["Simulator"]


def __getattr__(name: str) -> Any:
    # pyprob's RemoteModel uses only the connection, and works without the ppx extra.
    if name == "Simulator":
        for module in ("zmq", "flatbuffers", "psutil"):
            require(module, "tracestore[ppx]", "PPX simulators")
        from tracestore.interop.ppx.simulator import Simulator

        return Simulator
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
