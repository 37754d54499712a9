"""Chooses some of a dataset's traces, for `filter` and for indexing.

A mask of a store has a boolean for each trace, in the order of writing.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import numpy as np
import torch

from tracestore.arguments import whole_number
from tracestore.loading.batch.decoder import BatchDecoder
from tracestore.loading.stored import StoredTraces
from tracestore.redaction import without_folders
from tracestore.simulate.model.identity import describe_call
from tracestore.storage.columnar import columns
from tracestore.storage.columnar.rows import Rows
from tracestore.storage.store import Store, ignoring_damage
from tracestore.trace.trace import lookup_error

Tests = Mapping[str, Callable[[Any], object]]
#: A test of a whole trace, or of a batch.
Test = Callable[[Any], object]


def key_mask(
    store: Store,
    structure: str | Iterable[str] | None,
    length: int | Collection[int] | None,
    tolerant: bool,
) -> np.ndarray:
    """Returns a mask of the traces with one of these structures and lengths, from their sort
    keys."""
    hashes = None if structure is None else np.array([*map(_digest, as_list(structure))], "S16")
    if length is not None and not isinstance(length, Collection):
        length = [whole_number("length", length, minimum=0)]
    parts = [np.empty(0, bool)]
    for keys in store.key_column(columns.STRUCTURE, tolerant):
        mask = np.ones(len(keys), bool)
        if hashes is not None:
            mask &= np.isin(keys["hash"].copy().view("S16"), hashes)
        if length is not None:
            mask &= np.isin(
                keys["length"], [n for n in np.unique(keys["length"]).tolist() if n in length]
            )
        parts.append(mask)
    return np.concatenate(parts)


def value_mask(
    store: Store,
    candidates: np.ndarray,
    addresses: list[str],
    tests: Tests,
    batched: bool,
    tolerant: bool,
) -> np.ndarray:
    """Returns a mask of the `candidates` that have all the addresses and pass all the tests."""
    site_table = store.site_table
    for key in (*addresses, *tests):
        if not site_table.knows(key):
            raise lookup_error(key, site_table.addresses, False)
    mask = np.zeros(store.count, bool)
    for shelf, base in zip(store.shelves, store.starts):
        own = slice(base, base + shelf.entry.count)
        if not candidates[own].any():
            continue
        with ignoring_damage(tolerant):
            on_disk = candidates[own].copy()
            if shelf.order is not None:
                on_disk[shelf.order] = candidates[own]
            for number in range(len(shelf.index.ends)):
                block = on_disk[slice(*shelf.span(number))]
                if block.any():
                    with ignoring_damage(tolerant):  # They stay, to be reported when read.
                        _narrow(block, shelf.rows(number), addresses, tests, batched)
            mask[own] = on_disk if shelf.order is None else on_disk[shelf.order]
    return mask


def passing(source: StoredTraces, test: Test, batched: bool) -> np.ndarray:
    """Returns a mask of the traces that pass a test, which gets a batch or one trace at a time."""
    mask = np.ones(source.count, bool)  # Damaged traces stay, to be reported when they are read.
    for batch in source.scan():
        if batched:
            mask[batch.indices] = _verdicts("the test", test(batch), len(batch))
        else:
            mask[batch.indices] = [bool(test(trace)) for trace in batch.traces]
    return mask


def checked_part(index: Any, count: int) -> tuple[np.ndarray, str]:
    """Returns the indices that a mask or a list chooses from `count` traces, and the words "a mask"
    or "indices" for the history."""
    array = np.asarray(index.cpu() if isinstance(index, torch.Tensor) else index)
    if (
        isinstance(index, tuple)
        or array.ndim != 1
        or (array.size and array.dtype.kind not in "biu")
    ):
        raise TypeError(
            "an index must be an integer, a slice, a list of integers or a boolean for each trace, "
            f"not {index!r:.60}"
        )
    if array.dtype == bool:
        if len(array) != count:
            raise IndexError(f"the mask has {len(array):,} booleans for {count:,} traces")
        return np.flatnonzero(array), "a mask"
    if len(outside := array[(array < -count) | (array >= count)]):
        raise IndexError(f"index {outside[0]} is out of range for {count:,} traces")
    indices = array.astype(np.int64) % max(count, 1)
    distinct, counts = np.unique(indices, return_counts=True)
    if len(twice := distinct[counts > 1]):
        raise ValueError(
            f"a part has each trace at most once, but index {twice[0]} is repeated. A mask must "
            "have the dtype bool; to draw with replacement, use torch.utils.data.Subset"
        )
    return indices, "indices"


def describe_filter(**conditions: Any) -> str:
    """Returns a call of `filter` in words for the history. A test is known by its name."""

    def described(value: Any) -> str:
        if isinstance(value, Mapping):
            return "{" + ", ".join(f"{k!r}: {described(test)}" for k, test in value.items()) + "}"
        return describe_call(value, (), {}).public if callable(value) else f"{value!r:.200}"

    given = (f"{name}={described(v)}" for name, v in conditions.items() if v is not None)
    return without_folders(f"filter({', '.join(given)})")


def as_list(keys: str | Iterable[str] | None) -> list[str]:
    """Returns one key, several keys or None as a list."""
    return [] if keys is None else [keys] if isinstance(keys, str) else list(keys)


def _narrow(
    mask: np.ndarray, rows: Rows, addresses: list[str], tests: Tests, batched: bool
) -> None:
    """Clears the mask for each of a block's rows that lacks an address or fails a test."""
    decoder, site_table = BatchDecoder(rows), rows.site_table
    owners = decoder.variables.owners
    for key in addresses:
        sites = site_table.by_address.get(key, []) + site_table.by_name.get(key, [])
        mask &= np.isin(np.arange(rows.count), owners[np.isin(decoder.variables.sites, sites)])
    for key, test in tests.items():
        found = decoder.matches(key, 0, rows.count)
        found = found[mask[owners[found]]]
        mask[:] = False
        if len(found) and batched:
            for alike in decoder.by_form(found):
                result = test(decoder.values(alike))
                mask[owners[alike]] = _verdicts(f"the test of {key!r}", result, len(alike))
        elif len(found):
            mask[owners[found]] = [bool(test(value)) for value in decoder.each_value(found)]


def _verdicts(test: str, result: object, count: int) -> np.ndarray:
    """Returns a batched test's result as an array, and raises unless it has `count` booleans."""
    verdicts = np.asarray(result.cpu() if isinstance(result, torch.Tensor) else result)
    if verdicts.shape != (count,) or verdicts.dtype != bool:
        raise ValueError(
            f"with batched=True {test} must return a boolean for each of the {count} "
            f"traces that it is given, not {verdicts.dtype}{list(verdicts.shape)}"
        )
    return verdicts


def _digest(text: str) -> bytes:
    if not isinstance(text, str) or not re.fullmatch("[0-9a-fA-F]{32}", text):
        raise ValueError(f"a structure is a structure_hash of 32 hex digits, not {text!r}")
    return bytes.fromhex(text)
