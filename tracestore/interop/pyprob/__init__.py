"""Records pyprob's models, imports its files and trains its networks on stored traces.

Importing the files doesn't need pyprob to be installed.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tracestore.interop.pyprob.training import learn_inference_network

__all__ = ["learn_inference_network"]


def __getattr__(name: str) -> Any:
    # Importing pyprob reseeds every global generator, so that waits until it is needed.
    if name == "learn_inference_network":
        from tracestore.interop.pyprob.training import learn_inference_network

        return learn_inference_network
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
