"""Numbered runs of a simulator. Run n of a seed is the same trace wherever it is made."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tracestore.arguments import whole_number
from tracestore.errors import SimulatorError, UnstorableError
from tracestore.jobs.executors.engine import advance, should_isolate
from tracestore.jobs.executors.isolation import CrashError, ModelProcess
from tracestore.jobs.runs import Piece, Request, Runs
from tracestore.simulate.model.files import flush_files
from tracestore.simulate.model.programs import UnreachableError
from tracestore.simulate.runner import ModelRunner, stop_program
from tracestore.storage.columnar.rows import Rows, unite
from tracestore.storage.manifest.records import Failure
from tracestore.storage.shelf.writer import CHUNK_BYTES

# A model records nothing if this many runs are empty, or the fewest once the time is up.
_MOST_EMPTY, _FEWEST_EMPTY, _EMPTY_SECONDS = 1000, 20, 10


class Simulation:
    """The model runs in a child process if there is a timeout, or if the engine asks for that.

    Args:
        max_failures: How many failed runs each call of `chunks` may draw again.
        timeout: The seconds after which a run has failed.
        vectorize: How many traces a call of the model makes, if it is vectorized.

    Attributes:
        counts: The sum of the handler's.
        may_replace: Decides whether a leaking process is replaced. By default it is.
    """

    def __init__(
        self,
        simulator: ModelRunner,
        seed: int,
        max_failures: int = 0,
        timeout: float | None = None,
        vectorize: int | None = None,
    ) -> None:
        self.simulator, self.model, self.seed = simulator, simulator.call.public, seed
        self.max_failures, self.timeout = max_failures, timeout
        self.vectorize = None if vectorize is None else whole_number("vectorize", vectorize)
        self.counts: Counter[str] = Counter()
        self._runs = Runs(simulator, seed, max_failures, self.vectorize)
        self._child: ModelProcess | None = None
        self.may_replace: Callable[[Simulation], bool] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_child": None}

    def close(self) -> None:
        """Ends the child process, as dropping the simulation also does."""
        if self._child is not None:
            self._child.stop()
            self._child = None

    def chunks(
        self,
        numbers: Sequence[int],
        chunk_bytes: int | None = CHUNK_BYTES,
        failures: list[Failure] | None = None,
    ) -> Iterator[Rows]:
        """The traces with these numbers, in chunks of about `chunk_bytes`, or else in one.

        The runs that failed and were drawn again are added to `failures`.
        """
        failures = [] if failures is None else failures
        crashes: dict[tuple[int, int], str] = {}
        while True:
            parts, room = list[Rows](), chunk_bytes or math.inf
            while not parts or (len(numbers) and room > 0):
                piece = self._piece(numbers, room, self.max_failures - len(failures), crashes)
                if piece.rows.count:
                    self._require_statements(piece.rows, numbers[piece.rows.count - 1] + 1)
                parts.append(piece.rows)
                failures += piece.failures
                self.counts.update(piece.counts)
                done, numbers, room = (
                    numbers[: piece.rows.count],
                    numbers[piece.rows.count :],
                    room - piece.size,
                )
                crashes = {run: how for run, how in crashes.items() if run[0] not in done}
                advance(piece.rows.count)
            yield unite(parts)
            if not len(numbers):
                return

    def first_try(self, numbers: Sequence[int]) -> Rows | None:
        """Makes the first few of some runs, which count for nothing. Returns None if one fails."""
        try:
            return self._piece(numbers, math.inf, 0, {}).rows
        except UnreachableError:
            raise
        except (SimulatorError, UnstorableError):
            return None

    def _piece(
        self, numbers: Sequence[int], room: float, spare: int, crashes: dict[tuple[int, int], str]
    ) -> Piece:
        """Makes the first few of some runs, and replaces the process if it leaks."""
        request = Request(numbers, room, spare, crashes)
        is_here = self.timeout is None and not should_isolate()
        piece = self._runs.piece(request) if is_here else self._isolated(request, crashes)
        if piece.leaking and (self.may_replace is None or self.may_replace(self)):
            self.close()
            stop_program(self.simulator.model)
        return piece

    def _isolated(self, request: Request, crashes: dict[tuple[int, int], str]) -> Piece:
        """Starts again after each crash, which it adds to `crashes`."""
        while True:
            if self._child is None or not self._child.stop.alive:
                flush_files(*self.simulator.roots)
                self._child = ModelProcess(self._runs.piece, self.timeout)
            try:
                return self._child.call(request)
            except CrashError as crash:
                self._note_crash(crash, crashes, request.spare)

    def _note_crash(
        self, crash: CrashError, crashes: dict[tuple[int, int], str], spare: int
    ) -> None:
        if crash.run is None:
            raise SimulatorError(
                f"the process of {self.model} {crash.how} while the model wasn't running; "
                "finished shelves stay, and the same command continues from them"
            ) from None
        number, attempt = crash.run
        if len(crashes) >= spare:
            advice = self._runs.inflation_advice() if crash.timed_out else ""
            raise self._runs.error(crash.how + advice, number, attempt) from None
        crashes[number, attempt] = crash.how

    def _require_statements(self, rows: Rows, following: int) -> None:
        """Some traces may be empty, so the following runs are tried before a model is refused."""
        if not (self.simulator.has_recorded or rows.site_table.texts):
            tried, deadline = rows.count, time.monotonic() + _EMPTY_SECONDS
            while (more := self.first_try([following + tried])) and not more.site_table.texts:
                tried += more.count
                if tried >= (_MOST_EMPTY if time.monotonic() < deadline else _FEWEST_EMPTY):
                    raise SimulatorError(
                        f"{self.model} recorded nothing in {tried:,} runs. What a model returns "
                        "isn't stored, nor is a choice with control=False. Record each parameter "
                        'with theta = tracestore.sample("theta", prior), or with '
                        'tracestore.sample("theta", None, value=theta) if your own code draws it, '
                        'and each result with tracestore.observe("x", None, x)'
                    )
        self.simulator.has_recorded = True
