"""Refuses a map's function if what it gives a trace depends on the other traces of the batch.

A measured observation, which comes alone, couldn't be treated in the same way. Noise hides such a
dependence from a plain comparison, so the function is called on several random streams. Two numbers
that got the same noise then lie on a line, which numbers with noise of their own never do.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection

import torch
from torch import Tensor

from tracestore.loading.batch.batch import Batch
from tracestore.loading.mapping.comparing import ROUNDING, differences, observations_of
from tracestore.loading.mapping.function import SEEDING_ADVICE, SeededFunction
from tracestore.loading.stored import StoredTraces
from tracestore.messages import quoted

_STREAMS = 8
#: Only about this many elements of a large observation are compared.
_ELEMENTS = 4096
#: Points are on a line if they miss it by less than this share of their smallest distance.
_MISS = 0.01
_USE_CONSTANTS = (
    "If the function uses a statistic or the padding of the batch, take a constant instead, such "
    "as one from `dataset.statistics()`, and call `eval()` on a network"
)

#: Some elements of an observation, [streams, rows, elements], by its address, site and rows.
_Draws = dict[tuple[str, bytes, bytes], Tensor]


def refuse_dependence(
    function: SeededFunction, source: StoredTraces, indices: list[int], unsteady: Collection[str]
) -> None:
    """Calls the function on some traces, and on half of them in other batches, and raises if that
    changes their observations.

    Args:
        unsteady: The addresses whose noise comes from the operating system.
    """
    batch, half = source.batch(indices), len(indices) // 2
    if changed := _changed_alone(function, batch, source.batch(indices[half:])) - set(unsteady):
        raise ValueError(
            f"a trace's {quoted(changed)} depends on the batch that the trace is in. "
            f"{_USE_CONSTANTS}. If it draws from a generator with a fixed seed, every batch would "
            f"get the same noise. {SEEDING_ADVICE}"
        )
    draws = _draws(function, batch, half)
    if shared := {key[0] for key, own in draws.items() if _share_noise(own)}:
        raise ValueError(
            f"all traces of a batch get the same noise in {quoted(shared)}. Draw it with a row for "
            "each trace, as with torch.randn(len(batch)) or torch.randn_like(batch[name])"
        )
    other_batch = source.batch([*indices[:half], *[indices[-1]] * (len(indices) - half)])
    others = _draws(function, other_batch, half)
    if moved := {key[0] for key in draws.keys() & others.keys() if _moved(draws[key], others[key])}:
        raise ValueError(
            f"a trace's {quoted(moved)} depends on the batch that the trace is in. {_USE_CONSTANTS}"
        )


def _changed_alone(function: SeededFunction, batch: Batch, end: Batch) -> set[str]:
    """Returns the addresses that no seed affects, and whose values change when the `end` of a batch
    is mapped without the rest."""
    start, first, suspects = len(batch) - len(end), None, set[str]()
    for stream in range(_STREAMS):
        together = observations_of(function(batch, stream).cut(start, len(batch)))
        alone = observations_of(function(end, stream))
        if first is None:
            first, suspects = (together, alone), differences(together, alone, ROUNDING)
        suspects -= differences(first[0], together, 0) | differences(first[1], alone, 0)
        if not suspects:
            break
    return suspects


def _draws(function: SeededFunction, batch: Batch, count: int) -> _Draws:
    """Returns what each random stream gives the first `count` traces of a batch.

    An observation is left out unless all streams give it to the same traces, in the same shape.
    """
    found = defaultdict[tuple[str, bytes, bytes], list[Tensor]](list)
    for stream in range(_STREAMS):
        for key, (rows, values) in observations_of(function(batch, stream).cut(0, count)).items():
            flat = (values.real if values.is_complex() else values).reshape(len(rows), -1)
            found[*key, rows.tobytes()].append(flat[:, :: flat.shape[1] // _ELEMENTS + 1].double())
    return {key: torch.stack(own) for key, own in found.items() if len(own) == _STREAMS}


def _share_noise(draws: Tensor) -> bool:
    """Says whether the first two traces got the same noise in every stream."""
    return draws.shape[1] > 1 and _on_lines(draws[:, 0], draws[:, 1])


def _moved(draws: Tensor, others: Tensor) -> bool:
    """Says whether traces got the same noise in two batches, and yet other values."""
    spread = draws.amax(0) - draws.amin(0)
    differ = ((draws - others).abs() > ROUNDING * spread).any(0)
    return _on_lines(draws[:, differ], others[:, differ])


def _on_lines(x: Tensor, y: Tensor) -> bool:
    """Says whether y follows x along a line, in most columns where all their values differ."""
    gaps = [each.sort(0).values.diff(dim=0).amin(0) for each in (x, y)]
    x, y, varies = x - x.mean(0), y - y.mean(0), (gaps[0] > 0) & (gaps[1] > 0)
    misses = (y - x * (x * y).sum(0) / x.square().sum(0)).abs().amax(0)
    return bool(2 * (misses < _MISS * gaps[1])[varies].sum() > varies.sum())
