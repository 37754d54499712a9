"""Numbers for addresses, at a cost that doesn't depend on how many addresses there are."""

from __future__ import annotations

from collections.abc import Mapping, MutableMapping, Sequence
from contextlib import suppress
from operator import attrgetter

import numpy as np

from tracestore.loading.addresses import Address
from tracestore.storage.columnar.site_table import NO_CHOICE, SiteTable

Addresses = Mapping[str, Address] | Sequence[str]

#: The places of the addresses in the last few lists, by the list's id. A list may have changed or
#: been replaced since, so every answer is checked against it.
_places: dict[int, dict[str, int]] = {}
_LISTS = 4


def address_ids(
    site_table: SiteTable, addresses: Addresses | None, sites: np.ndarray
) -> np.ndarray:
    """For each of the sites, the id of its address, or NO_CHOICE if it isn't a controlled choice.

    Args:
        addresses: A dataset's `addresses`, or a list. None stands for the site table's own ids.
    """
    ids = site_table.choice_ids.take(sites)
    if addresses is None:
        return ids
    chosen = ids != NO_CHOICE
    sites = sites[chosen]
    if not isinstance(addresses, Mapping) or isinstance(addresses, MutableMapping):
        ids[chosen] = _looked_up(site_table, addresses, sites)
        return ids
    # A read-only mapping is asked about each site once.
    owner, known = site_table.memo.get("address ids", (None, None))
    if owner is not addresses:
        known = np.full(len(site_table.texts), NO_CHOICE)
        site_table.memo["address ids"] = addresses, known
    if len(new := sites[known.take(sites) == NO_CHOICE]):
        known[new] = _looked_up(site_table, addresses, new)
    ids[chosen] = known.take(sites)
    return ids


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
    with suppress(LookupError, AttributeError):
        numbers = list(map(_places[id(addresses)].__getitem__, wanted))
        if list(map(addresses.__getitem__, numbers)) == wanted:
            return numbers
    if len(_places) >= _LISTS:
        _places.clear()
    places = _places[id(addresses)] = {address: place for place, address in enumerate(addresses)}
    return list(map(places.__getitem__, wanted))
