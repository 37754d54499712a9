"""Reading on past damage, for those who ask to."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator

from tracestore.errors import CorruptDatasetError
from tracestore.loading.portable import Portable
from tracestore.storage.columnar.rows import Rows

logger = logging.getLogger(__name__)

#: "raise", "warn", or a function that is given the error, and raises it or returns to go on.
OnDamage = str | Callable[[CorruptDatasetError], object]

_PROBES = 1000
_GOLDEN = 0.6180339887


class DamagePolicy(Portable):
    def __init__(self, on_damage: OnDamage) -> None:
        if not callable(on_damage) and on_damage not in ("raise", "warn"):
            raise ValueError(f"on_damage must be 'raise', 'warn' or a function, not {on_damage!r}")
        self.choice = on_damage
        self.tolerant = on_damage != "raise"

    def salvage(
        self, read: Callable[[list[int]], Rows], items: list[int], stand_ins: Iterator[int]
    ) -> tuple[Rows, list[int], int]:
        """The rows that can be read, their items, and how many can't.

        If none can, one other trace stands in for them: a rank without a batch would leave the
        others waiting for it.
        """
        parts, kept = [], []
        errors: dict[str, list[CorruptDatasetError]] = {}
        for item in items:
            try:
                parts.append(read([item]))
                kept.append(item)
            except CorruptDatasetError as error:
                errors.setdefault(str(error), []).append(error)
        for first, *others in errors.values():
            if callable(self.choice):
                self.choice(first)
            logger.warning("skipped %d traces: %s", 1 + len(others), first)
        if kept:
            return Rows.join(parts), kept, len(items) - len(kept)
        for item in stand_ins:
            try:
                return read([item]), [item], len(items)
            except CorruptDatasetError:
                continue
        raise CorruptDatasetError(
            f"no readable trace was found to go on with: {next(iter(errors))}"
        )


def scattered(start: int, count: int) -> Iterator[int]:
    """Numbers below `count` that soon cover every part of the range."""
    return ((start + int(count * _GOLDEN * probe)) % count for probe in range(1, _PROBES))
