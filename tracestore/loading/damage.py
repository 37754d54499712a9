"""Lets a reader skip damaged traces, if the user has asked for that with `on_damage`."""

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
    """What a reader does when it meets damage.

    Attributes:
        choice: The user's `on_damage`.
        tolerant: Whether damaged traces are skipped. Otherwise they raise an error.
    """

    def __init__(self, on_damage: OnDamage) -> None:
        if not callable(on_damage) and on_damage not in ("raise", "warn"):
            raise ValueError(f"on_damage must be 'raise', 'warn' or a function, not {on_damage!r}")
        self.choice = on_damage
        self.tolerant = on_damage != "raise"

    def salvage(
        self, read: Callable[[list[int]], Rows], items: list[int], stand_ins: Iterator[int]
    ) -> tuple[Rows, list[int], int]:
        """Reads a batch trace by trace, and reports the traces that are damaged.

        Returns the rows that could be read, their items, and the number of items that were skipped.
        If none can be read, one other trace stands in for them, because a rank without a batch
        would leave the other ranks waiting.

        Args:
            read: Returns the rows of some items, or raises CorruptDatasetError.
            items: The indices of the batch's traces.
            stand_ins: The indices of other traces to try if the whole batch is damaged.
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
    """Yields numbers below `count` that soon cover every part of that range, from `start` on."""
    return ((start + int(count * _GOLDEN * probe)) % count for probe in range(1, _PROBES))
