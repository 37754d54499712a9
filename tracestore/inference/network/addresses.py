"""Finds the observation or choice of a network that an address belongs to.

Addresses that differ only in their numbers, such as `x_1` and `x_2` or `z` and `z#7`, have one
*stem*. Some of the numbers are *counters*, which tell repeats apart. The others tell different
variables apart.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tracestore.inference.network.blueprint import Choice, Observation

#: A hexadecimal number is a place in a program's code, and so is part of the stem.
OFFSET = re.compile(r"0x[0-9a-f]+")
_NUMBER = re.compile(rf"{OFFSET.pattern}|(\d{{1,18}})")
_REPEAT = re.compile(r"(.*?(?<!#)(?:##)*)#(\d{1,18})", re.DOTALL)
UNKNOWN = -1


@lru_cache(maxsize=1 << 16)
def split_address(address: str) -> tuple[str, tuple[int, ...]]:
    """Returns an address's stem and numbers. The last number is the one after "#", or else 1."""
    name, repeat = found.groups() if (found := _REPEAT.fullmatch(address)) else (address, "1")
    numbers = [int(each) for each in _NUMBER.findall(name) if each]
    stem = _NUMBER.sub(lambda number: "\0" if number[1] else number[0], name)
    return stem, (*numbers, int(repeat))


def without_counters(address: str, counters: Sequence[bool]) -> tuple[int, ...]:
    """Returns the numbers in an address that aren't counters, and so are shared by its repeats."""
    return tuple(n for n, counts in zip(split_address(address)[1], counters) if not counts)


def repeat_of(address: str, record: Observation) -> float:
    """Returns the position of an address among the repeats of an observation, from 1 upwards."""
    if record.order:
        ranks = _ranks(record.order)
        return ranks.get(address, len(ranks) + _counted(address, record.counters)) + 1
    return _counted(address, record.counters) - _counted(record.address, record.counters) + 1


def _counted(address: str, counters: Sequence[bool]) -> float:
    """Returns the counters of an address as the digits of one number."""
    number = 0.0
    for digit, counts in zip(split_address(address)[1], counters):
        if counts:
            number = number * 2**16 + digit
    return number


@lru_cache(maxsize=16)
def _ranks(order: tuple[str, ...]) -> dict[str, int]:
    return {address: rank for rank, address in enumerate(order)}


class AddressEntry(NamedTuple):
    """Says which choice or observation of a network an address belongs to.

    Attributes:
        id: The number of this entry in its `AddressBook`.
        choice, observation: The index of the choice or observation in the blueprint, or UNKNOWN.
        repeat: A number that rises from each repeat of an observation to the next.
    """

    id: int
    choice: int
    observation: int
    repeat: float


class AddressBook(Mapping[str, AddressEntry]):
    """Maps any address to its `AddressEntry`, which is made when it is first asked for.

    It can be passed to `Batch.by_family`. A choice that training never saw is treated as the most
    similar known choice with the same stem.
    """

    def __init__(self, observations: Sequence[Observation], choices: Sequence[Choice]) -> None:
        self._single = {o.address: n for n, o in enumerate(observations) if not o.counters}
        self._repeated, self._choices = _by_stem(observations), _by_stem(choices)
        self._observations = observations
        self._entries: dict[str, AddressEntry] = {}
        self._table = np.empty((0, 4))

    def __getitem__(self, address: str) -> AddressEntry:
        if (entry := self._entries.get(address)) is None:
            entry = AddressEntry(
                len(self._entries), self._choice(address), *self._observation(address)
            )
            self._entries[address] = entry
        return entry

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def look_up(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the `choice`, `observation` and `repeat` of the entries with these ids."""
        if len(self._table) < len(self._entries):
            self._table = np.vstack([self._table, list(self._entries.values())[len(self._table) :]])
        _, choices, observations, repeats = self._table.take(ids, 0).T
        return choices.astype(np.int64), observations.astype(np.int64), repeats

    def address_of(self, entry_id: int) -> str:
        return list(self._entries)[entry_id]

    def _choice(self, address: str) -> int:
        if (found := self._choices.get(split_address(address)[0])) is None:
            return UNKNOWN
        counters, known = found
        own = without_counters(address, counters)
        if own in known:
            return known[own]
        # The first and the last of a run of numbers are often special, so take one from the middle.
        distances = {numbers: _differences(own, numbers) for numbers in known}
        least = min(distances.values())
        nearest = sorted(numbers for numbers in known if distances[numbers] == least)
        return known[nearest[len(nearest) // 2]]

    def _observation(self, address: str) -> tuple[int, float]:
        if address in self._single:
            return self._single[address], 0.0
        counters, known = self._repeated.get(split_address(address)[0], ((), {}))
        if (number := known.get(without_counters(address, counters))) is None:
            return UNKNOWN, 0.0
        return number, repeat_of(address, self._observations[number])


def _by_stem(
    records: Sequence[Observation | Choice],
) -> dict[str, tuple[tuple[bool, ...], dict[tuple[int, ...], int]]]:
    """Indexes the repeated records by their stems. For each stem, it returns which of the numbers
    are counters, and the index of each record by its remaining numbers."""
    stems: dict[str, tuple[tuple[bool, ...], dict[tuple[int, ...], int]]] = {}
    for number, record in enumerate(records):
        if record.counters:
            _, known = stems.setdefault(split_address(record.address)[0], (record.counters, {}))
            known[without_counters(record.address, record.counters)] = number
    return stems


def _differences(first: tuple[int, ...], second: tuple[int, ...]) -> list[bool]:
    """Returns a sort key that is smaller the more of the leading numbers of two addresses agree."""
    return [a != b for a, b in zip(first, second)]
