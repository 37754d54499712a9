"""Finds the variables of some weighted runs by their keys."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress

import torch
from torch import Tensor

import tracestore as ts
from tracestore.inference.network.addresses import OFFSET, split_address
from tracestore.inference.results.marginal import Marginal
from tracestore.inference.survey.sample import unique_names
from tracestore.lazy import cached_property
from tracestore.loading.batch.by_address import AddressBatch
from tracestore.messages import quoted
from tracestore.simulate.recording.recorder import address_of


class Marginals:
    """The variables of a batch, each as a `Marginal` under the batch's importance weights."""

    def __init__(self, batch: ts.Batch) -> None:
        self._batch, self._log_weights = batch, batch.log_importance_weights

    def __getitem__(self, key: str) -> Marginal:
        """Returns the variable with an address or a name."""
        group = self._groups.get(key) if isinstance(key, str) else None
        if group is None or not isinstance(found := group.values, Tensor):
            try:
                return Marginal(key, *self._batch.padded(key), self._log_weights)
            except KeyError as error:
                if any(site.name == key for site in self._batch._decoder.rows.site_table.sites):
                    raise
                known = quoted(self._groups)
                raise KeyError(f"no run has {key!r}; their choices and tags are {known}") from error
        # This is far quicker than `padded`, which searches all variables for each key.
        values = found.new_zeros(len(self._batch), *found.shape[1:])
        mask = torch.zeros_like(values, dtype=torch.bool)
        values[group.rows], mask[group.rows] = found, True
        return Marginal(key, values, mask, self._log_weights)

    def key_of(self, address: str) -> str:
        """Returns an address's key: its name if that is unique, and otherwise the address."""
        return self._names.get(address, address)

    def select(self, keys: str | Iterable[str] | None) -> list[Marginal]:
        """Returns the variables with some keys, each followed by its repeats. Without keys, it
        returns all controlled choices and tags that are real numbers."""
        if keys is not None:
            keys = [keys] if isinstance(keys, str) else keys
            found = list({each.key: each for key in keys for each in self._selected(key)}.values())
            if others := [each.key for each in found if each.values.is_complex()]:
                raise TypeError(f"{quoted(others)} is complex; tag its real and imaginary parts")
            return found
        found = []
        for key in self._groups:
            with suppress(ts.NotStackableError):  # Such as text.
                found.append(self[key])
        return [each for each in found if each.shape.numel() and not each.values.is_complex()]

    def _selected(self, key: str) -> list[Marginal]:
        """Returns the variables that a key stands for.

        A variable's key stands for it and its repeats. "x" also stands for the series `x_0`, `x_1`
        and so on, and "w[3]" for one element of `w`.
        """
        suffix = r"#\d+" if key in self._groups else r"[_#]?\d+|\[\d+\]"
        pattern = re.compile(f"{re.escape(key)}(?:{suffix})")
        keys = sorted(filter(pattern.fullmatch, self._groups), key=split_address)
        if keys or key in self._groups:
            return [self[each] for each in [key] * (key in self._groups) + keys]
        if (whole := key.rpartition("[")[0]) in self._groups and key in self[whole].labels():
            return [self[whole].element(self[whole].labels().index(key))._replace(key=key)]
        return [self[key]]

    @cached_property
    def _groups(self) -> dict[str, AddressBatch]:
        groups = self._batch.by_address() | self._batch.by_address("tag")
        return {self.key_of(address): group for address, group in groups.items()}

    @cached_property
    def _names(self) -> dict[str, str]:
        sites = self._batch._decoder.rows.site_table.sites
        names = {site.address: site.name for site in sites}
        return _loop_names(names) | unique_names(names)

    def __reduce__(self) -> tuple[type, tuple[ts.Batch]]:
        return Marginals, (self._batch,)


def _loop_names(names: Mapping[str, str | None]) -> dict[str, str]:
    """Returns keys such as `z` and `z#2` for the addresses that a loop in a C++ simulator makes.

    Such addresses differ only in a count at their end. They get these keys if they all have one
    name, and no other address has it.

    Args:
        names: The name of each address.
    """
    places = defaultdict[str | None, set[str]](set)
    names_at = defaultdict[str, set[str | None]](set)
    for address, name in names.items():
        place = address.rpartition("__")[0]
        places[name].add(place)
        names_at[place].add(name)
    found = {}
    for address, name in names.items():
        place, _, use = address.rpartition("__")
        is_loop = use.isdigit() and len(places[name]) == len(names_at[place]) == 1
        if name and is_loop and OFFSET.search(place):
            found[address] = address_of(name, int(use))
    return found
