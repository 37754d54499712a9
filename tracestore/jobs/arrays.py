"""Turns arrays whose first dimension counts traces into rows, as `add_arrays` and imports need."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from tracestore.simulate.recording.recorder import address_of, naming_errors
from tracestore.storage.columnar.bulk import pack_statements
from tracestore.storage.columnar.rows import Rows
from tracestore.trace.distributions.batched import capture_rows
from tracestore.trace.distributions.codecs import capture_distribution
from tracestore.trace.executed import Executed, byte_rows, take_rows
from tracestore.trace.site import CONTROLLED, OBSERVED, TAG, Site, make_site
from tracestore.trace.values import capture_numeric, exact_array

_ROW_OVERHEAD = 200
_PIECE_BYTES = 16 << 20


class Arrays:
    """Named arrays of one length, checked and ready to be packed.

    An array on disk, such as h5py's or a memory map, is read a piece at a time.

    Args:
        latents, observed, tags: The arrays by name, each of the shape [traces, ...].
        distributions: For some latents, the prior of all their rows, or a batch with one for each.
        log_importance_weights: One number for each trace, or None for zeros.
    """

    def __init__(
        self,
        latents: Mapping[str, Any],
        observed: Mapping[str, Any],
        tags: Mapping[str, Any],
        distributions: Mapping[str, Any],
        log_importance_weights: Any = None,
    ) -> None:
        if unknown := sorted(distributions.keys() - latents.keys()):
            raise ValueError(f"{unknown[0]!r} has a distribution, but isn't one of the latents")
        self._variables: list[tuple[Site, Any, list[np.ndarray]]] = []
        lengths: dict[str, int] = {}
        for kind, arrays in ((CONTROLLED, latents), (OBSERVED, observed), (TAG, tags)):
            for name, array in arrays.items():
                if name in lengths:
                    raise ValueError(f"the name {name!r} is given twice")
                prior = distributions.get(name) if kind == CONTROLLED else None
                self._variables.append(_variable(kind, name, array, prior))
                lengths[name] = self._variables[-1][1].shape[0]
        if not lengths:
            raise ValueError("no arrays were given")
        self.count = next(iter(lengths.values()))
        self._weights = np.broadcast_to(0.0, self.count)
        if log_importance_weights is not None:
            weights = log_importance_weights
            weights = weights.detach().cpu().double() if torch.is_tensor(weights) else weights
            self._weights = np.asarray(weights, np.float64).reshape(-1)
            lengths["log_importance_weights"] = len(self._weights)
        if len(set(lengths.values())) > 1:
            raise ValueError(f"the arrays must have one row for each trace, but have {lengths}")

    def chunks(self, origin: int, first_row: int) -> Iterator[Rows]:
        """Yields the traces in chunks. Their ids have this origin, and count from `first_row`."""
        row_bytes = sum(site.value_size + site.distribution_size for site, _, _ in self._variables)
        step = max(_PIECE_BYTES // (row_bytes + _ROW_OVERHEAD), 1)
        for start in range(0, self.count, step):
            own, statements = slice(start, min(start + step, self.count)), []
            for site, array, parameters in self._variables:
                values = np.frombuffer(capture_numeric(array[own])[1], np.uint8)
                values = values.reshape(own.stop - start, site.value_size)
                statements.append(Executed([site], values, [take_rows(m, own) for m in parameters]))
            yield pack_statements(statements, self._weights[own], origin, first_row + start)


def _variable(kind: str, name: str, array: Any, prior: Any) -> tuple[Site, Any, list[np.ndarray]]:
    """Returns an array's site, the array in a form that can be sliced, and its prior's
    parameters."""
    if not isinstance(name, str):
        raise TypeError(f"a name must be text, not {name!r}")
    with naming_errors(kind, name):
        if not hasattr(array, "shape") or hasattr(array, "to_numpy"):
            array = exact_array(array)
        if not len(array.shape):
            raise ValueError(f"{name!r} must have a first dimension that counts the traces")
        first = array[:0]
        if not isinstance(first, torch.Tensor | np.ndarray):  # Such as one of JAX or Dask.
            array = first = np.asarray(array)
        _, dtype, (_, *shape) = capture_numeric(first[:0])[0]
    count, family, parameters = array.shape[0], None, []
    own = (*getattr(prior, "batch_shape", ()), *getattr(prior, "event_shape", ()))
    if prior is not None and _fits(own, shape):
        family, data = capture_distribution(prior)
        parameters = [byte_rows(data, 1)]
    elif prior is not None:
        # A batch needs all the dimensions, or it would be ambiguous when one has the size `count`.
        is_batch = prior.batch_shape[:1] == (count,) and len(own) == 1 + len(shape)
        if not is_batch or not _fits(own[1:], shape):
            raise ValueError(
                f"the distribution of {name!r} has the shape {list(own)}; it must be that of one "
                f"trace, whose value has the shape {shape}, or a batch of {count} such, "
                f"with {1 + len(shape)} dimensions"
            )
        family, parameters = capture_rows(prior, count) if count else (None, [])
    site = make_site(address_of(name), name, kind, ("tensor", dtype, tuple(shape)), family, ())
    return site, array, parameters


def _fits(shape: tuple[int, ...], value: list[int]) -> bool:
    """Says whether a shape broadcasts to the shape of a value."""
    pairs = zip(reversed(shape), reversed(value))
    return len(shape) <= len(value) and all(own in (1, other) for own, other in pairs)
