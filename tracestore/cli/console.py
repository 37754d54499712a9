"""Printing: bars and colour on a terminal, plain lines in a log."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO

from termcolor import colored
from tqdm import tqdm

from tracestore.jobs.executors.engine import Progress

_LOG_SECONDS = 10


class _Bar(tqdm):
    monitor_interval = 0  # Its thread would be running when workers are forked.


def printable(text: object) -> str:
    """One line in which nothing from a dataset can act on the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def emphasize(text: object, colour: Any = None, stream: TextIO | None = None) -> str:
    if not (stream or sys.stdout).isatty() or os.environ.get("NO_COLOR"):
        return printable(text)
    return colored(printable(text), colour, attrs=["bold"])


def say(text: object, label: str = "", colour: str | None = None) -> None:
    """A line of a command's result."""
    _write(sys.stdout, text, label, colour)


def complain(text: object, label: str = "error:", colour: str = "red") -> None:
    _write(sys.stderr, text, label, colour)


def holding_text(traces: int, shelves: int) -> str:
    what = "1 trace" if traces == 1 else f"{traces:,} traces"
    return f"{what} in {'1 shelf' if shelves == 1 else f'{shelves:,} shelves'}"


def size_text(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.0f} {unit}" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:.1f} TB"


@contextmanager
def progress(verb: str) -> Iterator[Progress]:
    """Shows the traces done, their rate and the time left."""
    display = _Display(verb)
    try:
        yield display.update
    finally:
        display.close()


class _Display:
    def __init__(self, verb: str) -> None:
        self._verb = verb
        self._bar: _Bar | None = None
        self._first: int | None = None
        self._began = self._logged = 0.0
        self._unlogged: tuple[int, int | None] | None = None

    def update(self, done: int, total: int | None) -> None:
        now = time.monotonic()
        if self._first is None:
            self._first, self._began, self._logged = done, now, now
            if sys.stderr.isatty():
                options = {"unit": " traces", "unit_scale": True, "dynamic_ncols": True}
                self._bar = _Bar(desc=self._verb, total=total, initial=done, **options)
        if self._bar is not None:
            self._bar.update(done - self._bar.n)
        elif done > self._first:
            self._unlogged = done, total
            if now - self._logged >= _LOG_SECONDS:
                self._log()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        elif self._unlogged and self._unlogged[0] == (self._unlogged[1] or self._unlogged[0]):
            self._log()

    def _log(self) -> None:
        assert self._unlogged is not None and self._first is not None
        (done, total), self._unlogged, self._logged = self._unlogged, None, time.monotonic()
        rate = (done - self._first) / max(self._logged - self._began, 1e-9)
        of, left = "", ""
        if total is not None:
            of, left = f" of {total:,}", f", {tqdm.format_interval((total - done) / rate)} left"
        _write(
            sys.stderr, f"{done:,}{of} traces, {rate:,.0f} a second{left}", f"{self._verb}:", None
        )


def _write(stream: TextIO, text: object, label: str, colour: str | None) -> None:
    line = f"{emphasize(label, colour, stream)} {printable(text)}" if label else printable(text)
    encoding = stream.encoding or "utf-8"
    print(line.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)
