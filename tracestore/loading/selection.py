"""Choosing some of a dataset's traces. Each function gives a mask, in the order of writing."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import numpy as np
import torch

from tracestore.arguments import whole_number
from tracestore.loading.batch.decoder import Decoder
from tracestore.storage.columnar import columns
from tracestore.storage.columnar.rows import Rows
from tracestore.storage.store import Store, ignoring_damage
from tracestore.trace.trace import lookup_error

Tests = Mapping[str, Callable[[Any], object]]


def key_mask(
    store: Store,
    structure: str | Iterable[str] | None,
    length: int | Collection[int] | None,
    tolerant: bool,
) -> np.ndarray:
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
    """Narrows the candidates to those that have the addresses and pass the tests."""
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


def as_list(keys: str | Iterable[str] | None) -> list[str]:
    return [] if keys is None else [keys] if isinstance(keys, str) else list(keys)


def _narrow(
    mask: np.ndarray, rows: Rows, addresses: list[str], tests: Tests, batched: bool
) -> None:
    decoder, site_table = Decoder(rows), rows.site_table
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
                mask[owners[alike]] = _verdicts(key, test(decoder.values(alike)), len(alike))
        elif len(found):
            mask[owners[found]] = [bool(test(value)) for value in decoder.each_value(found)]


def _verdicts(key: str, result: object, count: int) -> np.ndarray:
    verdicts = np.asarray(result.cpu() if isinstance(result, torch.Tensor) else result)
    if verdicts.shape != (count,) or verdicts.dtype != bool:
        raise ValueError(
            f"with batched=True the test of {key!r} must return a boolean for each of the {count} "
            f"traces that it is given, not {verdicts.dtype}{list(verdicts.shape)}"
        )
    return verdicts


def _digest(text: str) -> bytes:
    if not isinstance(text, str) or not re.fullmatch("[0-9a-fA-F]{32}", text):
        raise ValueError(f"a structure is a structure_hash of 32 hex digits, not {text!r}")
    return bytes.fromhex(text)
