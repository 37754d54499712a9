"""Applies the function of `map_dataset` to a batch, on random streams of the batch's own."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
import xxhash

from tracestore.loading.batch.batch import Batch
from tracestore.loading.batch.decoder import BatchDecoder
from tracestore.loading.noise import SeededCalls
from tracestore.loading.sampling.passes import Position
from tracestore.simulate.recording.recorder import address_of, naming_errors
from tracestore.storage.columnar import columns
from tracestore.storage.columnar.digests import VALUES
from tracestore.storage.columnar.observations import NewObservation, with_observations
from tracestore.storage.columnar.rows import Rows
from tracestore.storage.columnar.site_table import SiteTable
from tracestore.trace.forms import Form
from tracestore.trace.site import OBSERVED, make_site
from tracestore.trace.trace import lookup_error
from tracestore.trace.values import capture_numeric

Function = Callable[[Batch], Mapping[str, Any]]

#: Tells a map's streams from those of a model or a stream with the same seed. It never changes.
_STREAMS = 0x6D6170
SEEDING_ADVICE = (
    "Draw from torch, numpy.random or random, or seed the generator from one of those in each "
    "call, as with np.random.default_rng(np.random.randint(2**31))"
)


class SeededFunction:
    """A user's function, which turns a batch into the rows that are stored."""

    def __init__(self, function: Function, seed: int) -> None:
        self.function, self.seed = function, seed
        self._seeded = SeededCalls((function,), (_STREAMS, seed))

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy searches for the generators itself, and finds them under the same names.
        return SeededFunction, (self.function, self.seed)

    def __call__(self, batch: Batch, stream: int | None = None) -> Rows:
        """Returns the batch's traces with the observations that the function gives them.

        Args:
            stream: Selects the random streams. By default the traces' ids and values do, so that
                under one seed neither another part nor a second map repeats the noise.
        """
        decoder = batch._decoder
        at = Position(0, _digest(decoder.rows) if stream is None else stream)
        result = self._seeded(at, partial(self.function, batch))
        if not isinstance(result, Mapping) or not all(isinstance(key, str) for key in result):
            raise TypeError(
                "the function must return a dict of observations by name, such as "
                f"{{'y': batch['y'] / 10}}, not {result!r:.60}"
            )
        return _with_result(decoder, result)


def _digest(rows: Rows) -> int:
    digest = xxhash.xxh3_128()
    for column in (columns.IDENTITY, *VALUES, *range(columns.LARGE, rows.width)):
        digest.update(rows.data(column))
    return digest.intdigest()


def _with_result(decoder: BatchDecoder, result: Mapping[str, Any]) -> Rows:
    """Returns a batch's rows, with the observations that the function has returned."""
    variables, count = decoder.variables, decoder.rows.count
    dropped, added = [np.empty(0, np.intp)], list[NewObservation]()
    for key, values in result.items():
        address, name = _names(decoder.rows.site_table, key, values is None)
        found, places = decoder.matches(key, 0, count), np.full(count, -1)
        places[variables.owners[found]] = found
        sites = np.full(count, -1)
        sites[variables.owners[found]] = variables.sites[found]
        dropped.append(found)
        if values is None:
            continue
        for form, rows, matrix in _by_form(key, values, count):
            for number in np.unique(sites[rows]).tolist():
                old = None if number < 0 else decoder.rows.site_table.site(number)
                names = (address, name) if old is None else (old.address, old.name)
                site, own = make_site(*names, OBSERVED, form, None, ()), sites[rows] == number
                added.append(NewObservation(site, rows[own], matrix[own], places[rows[own]]))
    gone = np.concatenate(dropped)
    if len(np.unique(gone)) < len(gone):
        twice = variables.site(int(np.bincount(gone).argmax()))
        raise ValueError(f"the function gave {twice.name!r} twice, by its name and by its address")
    return with_observations(variables, gone, added)


def _names(site_table: SiteTable, key: str, drops: bool) -> tuple[str, str | None]:
    """Returns the address and name under which a trace gets an observation that it lacks."""
    numbers = site_table.by_address.get(key, []) + site_table.by_name.get(key, [])
    sites = list(map(site_table.site, numbers))
    for site in sites:
        if site.kind != OBSERVED:
            raise ValueError(
                f"{key!r} is a variable of the kind {site.kind!r}, and a map changes only "
                "observations; give the new observation another name"
            )
    if drops and not sites:
        observed = {site.address for site in site_table.sites if site.kind == OBSERVED}
        raise lookup_error(key, sorted(observed), False)
    if len({site.address for site in sites}) == 1 or key in site_table.by_address:
        return sites[0].address, sites[0].name
    return address_of(key), key


def _by_form(key: str, values: Any, count: int) -> Iterator[tuple[Form, np.ndarray, np.ndarray]]:
    """Yields each dtype and shape among a key's values, with the rows that have it and their bytes.

    The values are one array, or a list in which they may differ in shape or be None.
    """
    groups = defaultdict[Form, dict[int, bytes]](dict)
    with naming_errors(OBSERVED, key):
        if isinstance(values, list | tuple):
            shape = [len(values)]
            for row, value in enumerate(values):
                if value is not None:
                    form, data = capture_numeric(value)
                    groups[form][row] = data
        else:
            values = values if torch.is_tensor(values) else np.asanyarray(values)
            shape = list(values.shape)
        if shape[:1] != [count]:
            raise ValueError(
                f"the function must give {key!r} a row for each of the batch's {count} traces, "
                f"but its shape is {shape}"
            )
        if not isinstance(values, list | tuple):
            (kind, dtype, (_, *sides)), data = capture_numeric(values)
            yield (kind, dtype, tuple(sides)), np.arange(count), _matrix(data, count)
    for form, own in groups.items():
        yield form, np.array(list(own)), _matrix(b"".join(own.values()), len(own))


def _matrix(data: bytes, count: int) -> np.ndarray:
    return np.frombuffer(data, np.uint8).reshape(count, len(data) // count)
