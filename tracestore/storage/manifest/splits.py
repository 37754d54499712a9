"""The splits that a part came from. A saved part keeps them, so it splits as the part did."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

_Span = tuple[float, float]
#: In a plan, the key of the splits of all origins that have no key of their own.
_OTHERS = "*"


class Split(NamedTuple):
    """Some parts of a split: its seed, and where their fractions begin and end between 0 and 1."""

    seed: int
    spans: tuple[_Span, ...]


@dataclass(frozen=True)
class Splits:
    """The splits that a dataset's traces came from, the first one first.

    Attributes:
        by_origin: After a merge the traces may differ in that. Those whose ids begin with one of
            these numbers have splits of their own.
    """

    others: tuple[Split, ...] = ()
    by_origin: dict[int, tuple[Split, ...]] = field(default_factory=dict)

    def of(self, origin: int) -> tuple[Split, ...]:
        """Returns the splits of the traces whose ids begin with an origin."""
        return self.by_origin.get(origin, self.others)

    def followed_by(self, later: tuple[Split, ...]) -> Splits:
        """Returns these splits with some later ones added for every origin."""
        by_origin = {origin: own + later for origin, own in self.by_origin.items()}
        return Splits(self.others + later, by_origin)

    def to_json(self) -> dict[str, Any]:
        own = {f"{origin:016x}": _listed(splits) for origin, splits in self.by_origin.items()}
        return {_OTHERS: _listed(self.others), **own} if self.others or own else {}

    @classmethod
    def from_json(cls, raw: Any) -> Splits:
        """Reads the splits in a plan. No trace depends on them, so what is malformed is left
        out."""
        stored = raw if isinstance(raw, dict) else {}
        origins = (key for key in stored if re.fullmatch("[0-9a-f]{16}", key))
        by_origin = {int(key, 16): _parsed(stored[key]) for key in origins}
        return cls(_parsed(stored.get(_OTHERS)), by_origin)


def common_splits(parts: Sequence[Sequence[Split]]) -> tuple[Split, ...]:
    """Returns the splits that still leave traces out once these parts of one dataset are merged."""
    common = []
    for level in map(set, zip(*parts)):
        seeds, spans = {each.seed for each in level}, _united(each.spans for each in level)
        if len(seeds) > 1 or (len(level) > 1 and spans == ((0, 1),)):
            break
        common.append(Split(seeds.pop(), spans))
    return tuple(common)


def _united(groups: Iterable[tuple[_Span, ...]]) -> tuple[_Span, ...]:
    """Returns the union of some spans, as sorted spans that don't touch."""
    united: list[_Span] = []
    for start, stop in sorted(span for spans in groups for span in spans):
        if united and start <= united[-1][1]:
            start, earlier_stop = united.pop()
            stop = max(stop, earlier_stop)
        united.append((start, stop))
    return tuple(united)


def _listed(splits: tuple[Split, ...]) -> list[Any]:
    return [[seed, list(map(list, spans))] for seed, spans in splits]


def _parsed(raw: Any) -> tuple[Split, ...]:
    try:
        return tuple(
            Split(int(seed), tuple((float(start), float(stop)) for start, stop in spans))
            for seed, spans in raw
        )
    except (TypeError, ValueError, OverflowError):
        return ()
