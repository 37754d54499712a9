"""Finds the ids of addresses, at a cost that doesn't depend on how many addresses there are."""

from __future__ import annotations

from collections.abc import Mapping, MutableMapping, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import NoReturn

import numpy as np

from tracestore.loading.addresses import Address
from tracestore.storage.columnar.site_table import SiteTable

Addresses = Mapping[str, Address] | Sequence[str]

#: The places of the addresses in the last few lists, by the list's id. A list may have changed or
#: been replaced since, so every answer is checked against it.
_places: dict[int, dict[str, int]] = {}
_LISTS = 4


class NoAddressIds:
    """Takes the place of ids for which no addresses were given, and raises when it is used."""

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise no_addresses_error()

    __array__ = __getitem__ = __iter__ = __len__ = _refuse
    __eq__ = __ne__ = __ge__ = __gt__ = __le__ = __lt__ = __add__ = __sub__ = _refuse
    __torch_function__ = classmethod(_refuse)  # type: ignore[var-annotated,arg-type]

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name) if name.startswith("_") else no_addresses_error()

    def __repr__(self) -> str:
        return "<no address ids: no addresses were given>"


def no_addresses_error() -> ValueError:
    """Returns the error for address ids that are used although no addresses were given."""
    return ValueError(
        "address_ids need one numbering for all batches, since each dataset numbers only the "
        "addresses that it happens to have. Pass that of your training set, as in "
        "batch.by_family(training.addresses) or batch.packed(training.addresses)"
    )


def address_ids(site_table: SiteTable, addresses: Addresses, sites: np.ndarray) -> np.ndarray:
    """Returns the id of each site's address, by a dataset's `addresses` or by a list."""
    if not isinstance(addresses, Mapping) or isinstance(addresses, MutableMapping):
        return _looked_up(site_table, addresses, sites)
    # A read-only mapping is asked about each site once.
    owner, known = site_table.memo.get("address ids", (None, None))
    if owner is not addresses:
        known = np.full(len(site_table.texts), -1)
        site_table.memo["address ids"] = addresses, known
    if len(new := sites[known.take(sites) < 0]):
        known[new] = _looked_up(site_table, addresses, new)
    return known.take(sites)


def _looked_up(site_table: SiteTable, addresses: Addresses, sites: np.ndarray) -> np.ndarray:
    used, inverse = np.unique(sites, return_inverse=True)
    wanted = site_table.site_addresses[used].tolist()
    try:
        if isinstance(addresses, Mapping):
            numbers = list(map(attrgetter("id"), map(addresses.__getitem__, wanted)))
        else:
            numbers = _places_in(addresses, wanted)
    except KeyError as error:
        raise KeyError(
            f"the batch has {error.args[0]!r}, which isn't among the given addresses"
        ) from None
    return np.array(numbers, np.int64)[inverse]


def _places_in(addresses: Sequence[str], wanted: list[str]) -> list[int]:
    """Returns the index of each wanted address in a list, from a cached lookup table if it fits."""
    with suppress(LookupError, AttributeError):
        numbers = list(map(_places[id(addresses)].__getitem__, wanted))
        if list(map(addresses.__getitem__, numbers)) == wanted:
            return numbers
    if len(_places) >= _LISTS:
        _places.clear()
    places = _places[id(addresses)] = {address: place for place, address in enumerate(addresses)}
    return list(map(places.__getitem__, wanted))
