"""Prints the commands' output: bars and colour on a terminal, and plain lines in a log."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any, TextIO

from termcolor import colored
from tqdm import tqdm

from tracestore.jobs.executors.engine import Progress
from tracestore.messages import counted, printable

_LOG_SECONDS = 10


def say(text: object, label: str = "", colour: str | None = None) -> None:
    """Prints one line of a command's result to stdout, after an optional coloured label."""
    _write(sys.stdout, text, label, colour)


def complain(text: object, label: str = "error:", colour: str = "red") -> None:
    """Prints one line of an error or a warning to stderr, after a coloured label."""
    _write(sys.stderr, text, label, colour)


def holding_text(traces: int, shelves: int) -> str:
    """Returns a phrase such as "2,000 traces in 1 shelf"."""
    return f"{counted(traces, 'trace')} in {counted(shelves, 'shelf', 'shelves')}"


def size_text(size: float) -> str:
    """Formats a number of bytes in decimal units, as in "1.5 MB"."""
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.0f} {unit}" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:.1f} TB"


@contextmanager
def progress(verb: str) -> Iterator[Progress]:
    """Yields a function `(done, total)` that shows progress on stderr, labelled with `verb`."""
    display = _ProgressBar(verb) if sys.stderr.isatty() else _ProgressLog(verb)
    with closing(display):
        yield display.update


class _Tqdm(tqdm):
    monitor_interval = 0  # The monitor's thread would be running when workers are forked.


class _ProgressBar:
    """Shows progress on a terminal. The bar appears at the first update, which gives the total."""

    def __init__(self, verb: str) -> None:
        self._verb = verb
        self._bar: _Tqdm | None = None

    def update(self, done: int, total: int | None) -> None:
        if self._bar is None:
            options = {"unit": " traces", "unit_scale": True, "dynamic_ncols": True}
            self._bar = _Tqdm(desc=self._verb, total=total, initial=done, **options)
        self._bar.update(done - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


class _ProgressLog:
    """Shows progress in a log file, with a line every few seconds and one at the end."""

    def __init__(self, verb: str) -> None:
        self._verb = verb
        self._first: int | None = None
        self._began = self._logged = 0.0
        self._unlogged: tuple[int, int | None] | None = None

    def update(self, done: int, total: int | None) -> None:
        now = time.monotonic()
        if self._first is None:
            self._first, self._began, self._logged = done, now, now
        elif done > self._first:
            self._unlogged = done, total
            if now - self._logged >= _LOG_SECONDS:
                self._log(done, total)

    def close(self) -> None:
        if self._unlogged:
            done, total = self._unlogged
            if not total or done == total:
                self._log(done, total)

    def _log(self, done: int, total: int | None) -> None:
        self._unlogged, self._logged = None, time.monotonic()
        rate = (done - (self._first or 0)) / max(self._logged - self._began, 1e-9)
        of, left = "", ""
        if total is not None:
            of, left = f" of {total:,}", f", {tqdm.format_interval((total - done) / rate)} left"
        _write(sys.stderr, f"{done:,}{of} traces, {rate:,.0f} a second{left}", f"{self._verb}:")


def _write(stream: TextIO, text: object, label: str, colour: Any = None) -> None:
    label = printable(label)
    if label and stream.isatty() and not os.environ.get("NO_COLOR"):
        label = colored(label, colour, attrs=["bold"])
    print(f"{label} {printable(text)}" if label else printable(text), file=stream, flush=True)
