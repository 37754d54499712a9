"""Rows from arrays whose first dimension counts traces, as vectorized simulators give them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from tracestore.errors import UnstorableError
from tracestore.simulate.recorder import escape
from tracestore.storage.columnar.packing import pack_matrices
from tracestore.storage.columnar.rows import Rows
from tracestore.storage.shelf.writer import CHUNK_BYTES
from tracestore.trace.distributions.codecs import capture_distribution
from tracestore.trace.forms import Form
from tracestore.trace.site import CONTROLLED, OBSERVED, TAG, Site, make_site
from tracestore.trace.values import capture_numeric

_ROW_OVERHEAD = 200


class Arrays:
    """Named arrays of one length, checked and ready to be packed.

    Args:
        distributions: For some latents, the one distribution that all their values came from.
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
        self._variables: list[tuple[Site, Any, np.ndarray]] = []
        lengths: dict[str, int] = {}
        for kind, arrays in ((CONTROLLED, latents), (OBSERVED, observed), (TAG, tags)):
            for name, array in arrays.items():
                if name in lengths:
                    raise ValueError(f"the name {name!r} is given twice")
                prior = distributions.get(name) if kind == CONTROLLED else None
                self._variables.append(_variable(kind, name, array, prior))
                lengths[name] = len(array)
        if not lengths:
            raise ValueError("no arrays were given")
        self.count = next(iter(lengths.values()))
        self._weights = np.zeros(self.count)
        if log_importance_weights is not None:
            weights = torch.as_tensor(log_importance_weights, dtype=torch.float64)
            self._weights = weights.detach().cpu().numpy().reshape(-1)
            lengths["log_importance_weights"] = len(self._weights)
        if len(set(lengths.values())) > 1:
            raise ValueError(f"the arrays must have one row for each trace, but have {lengths}")

    def chunks(self, origin: int, first_row: int) -> Iterator[Rows]:
        row_bytes = sum(site.value_size + site.distribution_size for site, _, _ in self._variables)
        step = max(CHUNK_BYTES // (row_bytes + _ROW_OVERHEAD), 1)
        for start in range(0, self.count, step):
            weights = self._weights[start : start + step]
            matrices = [
                (
                    site,
                    _matrix(array[start : start + step], len(weights), site.value_size),
                    np.broadcast_to(parameters, (len(weights), len(parameters))),
                )
                for site, array, parameters in self._variables
            ]
            yield pack_matrices(matrices, weights, origin, first_row + start)


def _variable(kind: str, name: str, array: Any, prior: Any) -> tuple[Site, Any, np.ndarray]:
    if not isinstance(name, str):
        raise TypeError(f"a name must be text, not {name!r}")
    try:
        if not isinstance(array, torch.Tensor | np.ndarray):
            array = np.asarray(array)
        if not array.ndim:
            raise ValueError(f"{name!r} must have a first dimension that counts the traces")
        _, dtype, (_, *shape) = capture_numeric(array[:0])[0]
    except UnstorableError as error:
        raise UnstorableError(f"{kind} {name!r}: {error}") from None
    value: Form = ("tensor", dtype, tuple(shape))
    family, parameters = (None, b"") if prior is None else capture_distribution(prior)
    if hasattr(prior, "batch_shape") and not _fits((*prior.batch_shape, *prior.event_shape), shape):
        raise ValueError(
            f"the distribution of {name!r} must be that of one trace, whose value has the shape "
            f"{shape}, but it has {[*prior.batch_shape, *prior.event_shape]}; "
            "use add() where it varies"
        )
    site = make_site(escape(name), name, kind, value, family, ())
    return site, array, np.frombuffer(parameters, np.uint8)


def _fits(shape: tuple[int, ...], value: list[int]) -> bool:
    """Whether a shape broadcasts to that of a value."""
    pairs = zip(reversed(shape), reversed(value))
    return len(shape) <= len(value) and all(own in (1, other) for own, other in pairs)


def _matrix(array: Any, count: int, size: int) -> np.ndarray:
    return np.frombuffer(capture_numeric(array)[1], np.uint8).reshape(count, size)
