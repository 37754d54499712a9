"""The loop that runs a model, in whichever process that is. It makes one short piece at a time."""

from __future__ import annotations

import resource
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from tracestore.errors import SimulatorError, UnstorableError
from tracestore.jobs.executors.isolation import IDLE
from tracestore.simulate.recorder import TooLongError
from tracestore.simulate.seeding import Streams, borrowed_streams
from tracestore.simulate.simulator import Simulator
from tracestore.storage import checksummed_json
from tracestore.storage.columnar.columns import make_column
from tracestore.storage.columnar.packing import Packer
from tracestore.storage.columnar.rows import Rows, Table
from tracestore.storage.manifest.records import Failure

_TOGETHER = 8  # Runs that are seeded at one time.
_ERROR_LENGTH = 300
# A crash loses the piece that was being made, and progress is reported after each.
_PIECE_SECONDS = 0.5
_PIECE_BYTES = 16 << 20
#: How much a child process may grow after its first run before it is replaced.
_LEAK_BYTES = 512 << 20


class Request(NamedTuple):
    """
    Attributes:
        numbers: The runs that are still to make. A piece has the first few of them.
        room: The piece ends once it has this many bytes.
        spare: How many more failed runs may be drawn again.
        crashes: For each number and attempt that has ended a child process, how it did.
    """

    numbers: Sequence[int]
    room: float
    spare: int
    crashes: Mapping[tuple[int, int], str]


class Piece(NamedTuple):
    """
    Attributes:
        runs: How many of the request's numbers it covers.
        leaking: The process that made it should be replaced.
    """

    rows: Rows
    runs: int
    size: int
    failures: list[Failure]
    leaking: bool

    def __reduce__(self) -> tuple[Any, ...]:
        rows = self.rows
        table = [(bytes(rows.data(column)), rows.sizes(column)) for column in range(rows.width)]
        return _unpickle, (table, rows.count, rows.site_table, *self[1:])


@dataclass
class Runs:
    simulator: Simulator
    model: str
    seed: int
    max_failures: int

    def __post_init__(self) -> None:
        self._origin = int(checksummed_json.digest([self.seed, self.model]), 16)
        self._first_peak = 0

    def piece(self, request: Request, note: memoryview | None = None) -> Piece:
        """`note` is given in a child process, whose parent reads there which run is under way."""
        numbers, packer, failures = request.numbers, Packer(), list[Failure]()
        crashed = {number for number, _ in request.crashes}
        room, done, leaking = min(request.room, _PIECE_BYTES), 0, False
        generators, directory = self.simulator.generators, self.simulator.directory
        generators.refresh()
        with borrowed_streams(generators.named) as streams, directory.entered():
            deadline = time.monotonic() + _PIECE_SECONDS
            for number in numbers:
                # What came before a crash is handed over first, and so is made at most twice.
                if done and (number in crashed or time.monotonic() > deadline):
                    break
                if not done % _TOGETHER:
                    streams.prepare([(self.seed, n, 0) for n in numbers[done : done + _TOGETHER]])
                self._add(packer, streams, number, request, failures, note)
                done += 1
                leaking = note is not None and done % _TOGETHER == 1 and self._has_leaked()
                if leaking or packer.size >= room:
                    break
        size = packer.size
        return Piece(packer.finish(), done, size, failures, leaking)

    def error(self, what: str, number: int, attempt: int) -> SimulatorError:
        """For a failed run that can't be drawn again."""
        past = ", one failure more than max_failures allows" if self.max_failures else ""
        return SimulatorError(
            f"{self.model} {what} in trace {number}{past}; {self._recipe(number, attempt)}"
        )

    def _add(
        self,
        packer: Packer,
        streams: Streams,
        number: int,
        request: Request,
        failures: list[Failure],
        note: memoryview | None,
    ) -> None:
        """Draws a run again until it succeeds."""
        attempt = 0
        while True:
            if (text := request.crashes.get((number, attempt))) is None:
                try:
                    trace = self._run(streams, number, attempt, note)
                    packer.add(trace, self._origin, number, check=None)
                    return
                except UnstorableError as error:
                    advice = self._advice(error)
                    recipe = self._recipe(number, attempt)
                    raise UnstorableError(f"{error}{advice}; {recipe}") from error
                except (Exception, SystemExit) as error:
                    if isinstance(error, SystemExit) and note is None:
                        raise  # It may come from the caller's signal handler.
                    what, text = self._describe(error)
                    if len(failures) >= request.spare:
                        raise self.error(what + self._advice(error), number, attempt) from error
            failures.append(Failure(self.seed, number, attempt, text))
            attempt += 1

    def _run(self, streams: Streams, number: int, attempt: int, note: memoryview | None) -> Any:
        """A run that turns out to have drawn from an unseeded generator is made again."""
        while True:
            if note is not None:
                note[1], note[0] = attempt, number
            try:
                trace = self.simulator.run(partial(streams.select, self.seed, number, attempt))
            finally:
                if note is not None:
                    note[0] = IDLE
            if self.simulator.generators.search_after_first_run():
                streams.private = self.simulator.generators.named
            elif not streams.adopt_accelerators():
                return trace

    def _has_leaked(self) -> bool:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        peak *= 1 if sys.platform == "darwin" else 1024
        self._first_peak = self._first_peak or peak
        return peak - self._first_peak > _LEAK_BYTES

    def _describe(self, error: BaseException) -> tuple[str, str]:
        """What the model did, and the text of the failure's record."""
        if isinstance(error, SystemExit):
            what = text = f"called sys.exit({', '.join(map(repr, error.args))})"[:_ERROR_LENGTH]
        elif isinstance(error, TooLongError):
            limit = "max_length=" if self.simulator.max_length else ""
            what = text = f"made more than {limit}{error.args[0]:,} choices"
        else:
            text = f"{type(error).__name__}: {error}"[:_ERROR_LENGTH]
            what = f"raised {text}"
        return what, text

    def _advice(self, error: BaseException) -> str:
        endless = isinstance(error, TooLongError | RecursionError | MemoryError)
        if endless or "number of variables" in str(error):
            return self.inflation_advice()
        return ""

    def inflation_advice(self) -> str:
        """For a run that didn't end."""
        if not self.simulator.inflates:
            return ""
        return (
            " (prior inflation makes all categories equally likely, so a grammar or loop that "
            "ends under the prior may never end; turn it off, or set max_length and max_failures "
            "to draw such runs again)"
        )

    def _recipe(self, number: int, attempt: int) -> str:
        options = [f"{number + 1}, seed={self.seed}"]
        options += ["args=..."] * bool(self.simulator.args)
        options += ["kwargs=..."] * bool(self.simulator.kwargs)
        options += [
            f"{name}={'True' if value is True else '...'}"
            for name, value in self.simulator.handler.options().items()
            if value
        ]
        options += ["prune=False"] * (not self.simulator.prune)
        which = "the first try of that trace" if attempt else "that run"
        return f"to repeat {which}: tracestore.OnlineDataset(model, {', '.join(options)})[{number}]"


def _unpickle(columns: list[Any], count: int, site_table: Any, *rest: Any) -> Piece:
    table = Table(enumerate(make_column(data, sizes) for data, sizes in columns))
    return Piece(Rows.of(table, count, site_table), *rest)
