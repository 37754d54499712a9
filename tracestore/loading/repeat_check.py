"""Refuses an online dataset whose traces repeat one another's draws."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import groupby
from typing import Any

from tracestore.errors import RepeatedDrawsError
from tracestore.jobs.draws import DrawDigests, fixed_observations
from tracestore.jobs.repeats import judge
from tracestore.storage.columnar import columns
from tracestore.storage.columnar.rows import Rows, unite

_FEWEST_TRACES, _MOST_TRACES = 32, 256


class RepeatCheck:
    """Checks the first traces that an online dataset makes for draws that repeat."""

    def __init__(self, is_drawn: Callable[[float], bool]) -> None:
        self._is_drawn, self._fault = is_drawn, ""
        self._waiting: dict[bytes, Rows] | None = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return RepeatCheck, (self._is_drawn,)

    def add(self, rows: Rows) -> None:
        """Takes the next traces. Once repeated draws have been seen, every call raises an error."""
        if (waiting := self._waiting) is not None:
            for number in range(min(rows.count, _MOST_TRACES)):
                trace = rows.cut(number, number + 1)  # One that is read again is no repeat.
                waiting[bytes(trace.data(columns.IDENTITY))] = trace
            if len(waiting) >= _FEWEST_TRACES:
                self._waiting, draws, first = None, DrawDigests(), unite(_merged(waiting.values()))
                draws.add(first, in_order=True)
                doubts, refused = judge(draws, fixed_observations([first]), self._is_drawn)
                self._fault = "; ".join(doubts) if refused else ""
        if self._fault:
            raise RepeatedDrawsError(self._fault)


def _merged(traces: Iterable[Rows]) -> list[Rows]:
    """Joins neighbours that share a site table."""
    return [Rows.join(list(own)) for _, own in groupby(traces, lambda rows: id(rows.site_table))]
