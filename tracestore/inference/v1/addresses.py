"""Numbers the addresses for a network of version 1, including addresses that it has never seen."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple


class V1AddressEntry(NamedTuple):
    id: int


class V1AddressBook(Mapping[str, V1AddressEntry]):
    """Gives every address an id, for `Batch.by_family`.

    Addresses that differ only in their numbers, such as `x_1` and `x_2` or `z` and `z#7`, have one
    *stem* and share a part of their embedding. The known addresses have the first ids. An unknown
    address gets the id of its stem, or the last id if its stem is unknown too.

    Attributes:
        stems: For each id, the index of its stem.
        proposed: For each id, whether the network proposes choices with that id.
    """

    def __init__(self, addresses: Sequence[str], proposed: Sequence[bool]) -> None:
        self._known = {address: V1AddressEntry(number) for number, address in enumerate(addresses)}
        self._stems: dict[str, int] = {}
        own = [self._stems.setdefault(_stem(each), len(self._stems)) for each in addresses]
        left_out = {stem for stem, chosen in zip(own, proposed) if not chosen}
        self.stems = [*own, *range(len(self._stems) + 1)]
        self.proposed = [*proposed, *(n not in left_out for n in range(len(self._stems))), False]

    def __getitem__(self, address: str) -> V1AddressEntry:
        if (entry := self._known.get(address)) is not None:
            return entry
        return V1AddressEntry(len(self._known) + self._stems.get(_stem(address), len(self._stems)))

    def __contains__(self, address: object) -> bool:
        return address in self._known

    def __iter__(self) -> Iterator[str]:
        return iter(self._known)

    def __len__(self) -> int:
        return len(self._known)


def _stem(address: str) -> str:
    return re.sub(r"#?\d+", "", address)
