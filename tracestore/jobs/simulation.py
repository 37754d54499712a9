"""Makes the numbered runs of a model. Run n of a seed gives the same trace wherever it is made.

Runs are made in *pieces* of about half a second, in this process or in a child. A crash of the
child loses one piece, which is then made again with another attempt at the run that crashed.
"""

from __future__ import annotations

import math
import resource
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from tracestore.arguments import whole_number
from tracestore.errors import RepeatedDrawsError, SimulatorError, UnstorableError
from tracestore.jobs.executors.engine import advance, should_isolate
from tracestore.jobs.executors.forking import can_fork
from tracestore.jobs.executors.isolation import IDLE, CrashError, ModelProcess
from tracestore.jobs.failures import FailureTexts
from tracestore.simulate.model.files import close_files_at_exit, flush_files
from tracestore.simulate.model.programs import UnreachableError
from tracestore.simulate.randomness.seeding import Streams, borrowed_streams
from tracestore.simulate.recording.run_size import OversizedRunError
from tracestore.simulate.runner import ModelRunner, stop_program
from tracestore.storage.columnar.bulk import pack_statements
from tracestore.storage.columnar.columns import make_column
from tracestore.storage.columnar.packing import Packer
from tracestore.storage.columnar.rows import Rows, Table, unite
from tracestore.storage.manifest.records import Failure, origin_of
from tracestore.storage.shelf.writer import CHUNK_BYTES

_PIECE_SECONDS, _PIECE_BYTES = 0.5, 16 << 20
#: The random streams of this many runs are prepared at once.
_SEEDED_TOGETHER = 8
#: How much a child process or a program may grow after its first run before it is replaced.
_LEAK_BYTES = 512 << 20
#: A model is refused after `_MOST_EMPTY` runs that record nothing, or after `_FEWEST_EMPTY` once
#: they have taken `_EMPTY_SECONDS`.
_MOST_EMPTY, _FEWEST_EMPTY, _EMPTY_SECONDS = 1000, 20, 10


@dataclass
class RunLog:
    """The failed runs that were drawn again, and the sum of what the handler counted."""

    failures: list[Failure] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)

    def update(self, other: RunLog) -> None:
        self.failures += other.failures
        self.counts.update(other.counts)


class _Request(NamedTuple):
    """Asks for the next piece.

    Attributes:
        numbers: The runs that are still to be made. The piece has the first few of them.
        max_bytes: The piece ends once it has this many bytes.
        failures_left: How many more failed runs may be drawn again.
        crashes: How the child process ended, by the number and attempt of each run that ended it.
    """

    numbers: Sequence[int]
    max_bytes: float
    failures_left: int
    crashes: dict[tuple[int, int], str]


class _Piece(NamedTuple):
    """The traces for the first few numbers of a request, and their size in bytes."""

    rows: Rows
    size: int
    log: RunLog
    is_leaking: bool

    def __reduce__(self) -> tuple[Any, ...]:
        rows = self.rows
        table = [(bytes(rows.data(column)), rows.sizes(column)) for column in range(rows.width)]
        return _unpickle_piece, (table, rows.count, rows.site_table, *self[1:])


def _unpickle_piece(columns: list[Any], count: int, site_table: Any, *rest: Any) -> _Piece:
    table = Table(enumerate(make_column(data, sizes) for data, sizes in columns))
    return _Piece(Rows.of(table, count, site_table), *rest)


class Simulation:
    """Seeds and runs a model, draws failed runs again, and packs the traces into rows.

    The model runs in a child process if there is a timeout, or if the engine asks for that.

    Args:
        max_failures: How many failed runs each call of `chunks` may draw again.
        timeout: The seconds after which a run has failed.
        vectorize: How many traces a call of the model makes, if it is vectorized. Every call starts
            at a multiple of this number, so a trace doesn't depend on where a shelf or a job ends.

    Attributes:
        may_replace: Decides whether a process that leaks memory is replaced. By default it is.
    """

    def __init__(
        self,
        simulator: ModelRunner,
        seed: int,
        max_failures: int = 0,
        timeout: float | None = None,
        vectorize: int | None = None,
    ) -> None:
        self.simulator, self.model_name, self.seed = simulator, simulator.call.public, seed
        self.max_failures, self.timeout = max_failures, timeout
        self.vectorize = None if vectorize is None else whole_number("vectorize", vectorize)
        if self.vectorize and simulator.program:
            raise ValueError(f"{simulator.model} makes one trace a run; leave out vectorize")
        self.may_replace: Callable[[Simulation], bool] | None = None
        self._origin = origin_of(seed, simulator.call.private)
        self._texts = FailureTexts(simulator, seed, max_failures, self.vectorize)
        self._child: ModelProcess | None = None
        #: In the child, the shared memory from which the parent reads which run is under way.
        self._current_run: memoryview | None = None
        #: The number and rows of a vectorized call whose last traces haven't been asked for yet.
        self._open_call: tuple[int, Rows] | None = None
        self._first_peak = 0
        self._skipped_search = False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_child": None, "_open_call": None}

    def close(self) -> None:
        """Ends the child process, as dropping the simulation also does."""
        if self._child is not None:
            self._child.stop()
            self._child = None

    def chunks(
        self,
        numbers: Sequence[int],
        chunk_bytes: int | None = CHUNK_BYTES,
        log: RunLog | None = None,
    ) -> Iterator[Rows]:
        """Yields the traces with these numbers, in chunks of about `chunk_bytes` or else in one.

        The failed runs and the handler's counts are added to `log`.
        """
        log = log or RunLog()
        crashes: dict[tuple[int, int], str] = {}
        while True:
            parts, room = list[Rows](), chunk_bytes or math.inf
            while not parts or (len(numbers) and room > 0):
                failures_left = self.max_failures - len(log.failures)
                piece = self._next_piece(_Request(numbers, room, failures_left, crashes))
                done, numbers = numbers[: piece.rows.count], numbers[piece.rows.count :]
                if len(done):
                    self._require_statements(piece.rows, done[-1] + 1)
                parts.append(piece.rows)
                log.update(piece.log)
                room -= piece.size
                crashes = {run: how for run, how in crashes.items() if run[0] not in done}
                advance(piece.rows.count)
            yield unite(parts)
            if not len(numbers):
                return

    def first_try(self, numbers: Sequence[int]) -> Rows | None:
        """Returns the first few of some traces, or None if a run fails. Nothing is counted."""
        try:
            return self._next_piece(_Request(numbers, math.inf, 0, {})).rows
        except UnreachableError:
            raise
        except (SimulatorError, UnstorableError):
            return None

    def _require_statements(self, rows: Rows, following: int) -> None:
        """Raises if the model records nothing in these runs, nor in many that follow them."""
        if not (self.simulator.has_recorded or rows.site_table.texts):
            tried, deadline = rows.count, time.monotonic() + _EMPTY_SECONDS
            while (more := self.first_try([following + tried])) and not more.site_table.texts:
                tried += more.count
                if tried >= (_MOST_EMPTY if time.monotonic() < deadline else _FEWEST_EMPTY):
                    raise SimulatorError(
                        f"{self.model_name} recorded nothing in {tried:,} runs. What a model "
                        "returns isn't stored, nor is a choice with control=False. Record each "
                        'parameter with theta = tracestore.sample("theta", prior), or with '
                        'tracestore.sample("theta", None, value=theta) if your own code draws it, '
                        'and each result with tracestore.observe("x", None, x)'
                    )
        self.simulator.has_recorded = True

    def _next_piece(self, request: _Request) -> _Piece:
        """Makes a piece here or in the child, and ends the model's process if that leaks."""
        in_child = self.timeout is not None or should_isolate()
        piece = self._ask_child(request) if in_child else self._make_piece(request)
        if piece.is_leaking and (self.may_replace is None or self.may_replace(self)):
            self.close()
            stop_program(self.simulator.model)
        return piece

    def _ask_child(self, request: _Request) -> _Piece:
        """Gets a piece from the child. A crash is added to the request, which a new child gets."""
        while True:
            if self._child is None or not self._child.stop.alive:
                files = flush_files(*self.simulator.roots)
                work = partial(self._answer_parent, files if can_fork() else None)
                self._child = ModelProcess(work, self.timeout)
            try:
                return self._child.call(request)
            except CrashError as crash:
                if crash.run is None or len(request.crashes) >= request.failures_left:
                    raise self._texts.crash_error(crash) from None
                number, attempt = crash.run
                request.crashes[number, attempt] = crash.how

    # The methods from here on run in the process that runs the model.

    def _answer_parent(
        self, inherited_files: list[Any] | None, request: _Request, current_run: memoryview
    ) -> _Piece:
        if self._current_run is None:
            close_files_at_exit(self.simulator.roots, inherited_files)
        self._current_run = current_run
        return self._make_piece(request)

    def _make_piece(self, request: _Request) -> _Piece:
        """Makes a piece, and makes it again if the model has gained a generator meanwhile."""
        self.simulator.start()
        generators = self.simulator.generators
        if generators.is_quick:
            generators.refresh()
        piece, new_paths = self._run_piece(request), generators.refresh()
        may_be_older, self._skipped_search = self._skipped_search, new_paths is None
        if not new_paths:
            return piece
        if may_be_older and self.simulator.in_workers:  # Earlier pieces can't be made again.
            raise RepeatedDrawsError(
                f"{self.model_name} made the generator {new_paths[0].rpartition('/')[2]!r} after "
                "its first run, so workers have drawn from it before it was seeded, and may repeat "
                "one another's draws. Make it before the job begins, and write to another folder"
            )
        self._open_call = None
        return self._run_piece(request)

    def _run_piece(self, request: _Request) -> _Piece:
        generators, directory = self.simulator.generators, self.simulator.directory
        request, log = request._replace(max_bytes=min(request.max_bytes, _PIECE_BYTES)), RunLog()
        run = self._run_vectorized if self.vectorize else self._run_singly
        with borrowed_streams(generators.named) as streams, directory.entered():
            piece = run(streams, request, log)
        log.counts.update(self.simulator.handler.counts)
        self.simulator.handler.counts.clear()
        return piece

    def _run_singly(self, streams: Streams, request: _Request, log: RunLog) -> _Piece:
        numbers, packer, is_leaking = request.numbers, Packer(), False
        crashed = {number for number, _ in request.crashes}
        deadline = time.monotonic() + _PIECE_SECONDS

        def pack(trace: Any, number: int) -> None:
            packer.add(trace, self._origin, number, check=None)

        for done, number in enumerate(numbers):
            # The piece ends before a run that has crashed. If that run crashes again, the traces
            # before it are then safe with the parent.
            if done and (number in crashed or time.monotonic() > deadline):
                break
            if starts_group := not done % _SEEDED_TOGETHER:
                group = numbers[done : done + _SEEDED_TOGETHER]
                streams.prepare([(self.seed, each, 0) for each in group])
            self._run_with_retries(pack, streams, number, request, log.failures)
            is_leaking = starts_group and self._has_leaked()
            if is_leaking or packer.size >= request.max_bytes:
                break
        size = packer.size
        return _Piece(packer.finish(), size, log, is_leaking)

    def _run_vectorized(self, streams: Streams, request: _Request, log: RunLog) -> _Piece:
        """Cuts the traces from whole calls of the model. A call has its first trace's number."""
        assert self.vectorize is not None
        numbers, parts, size = request.numbers, list[Rows](), 0
        crashed = {number for number, _ in request.crashes}
        deadline, in_order = time.monotonic() + _PIECE_SECONDS, isinstance(numbers, range)

        def pack(recorded: Any, first: int) -> Rows:
            statements, log_weights = recorded
            return pack_statements(statements, log_weights, self._origin, first, check=None)

        while len(numbers) and size < request.max_bytes:
            skip = numbers[0] % self.vectorize
            first = numbers[0] - skip
            count = min(self.vectorize - skip, len(numbers) if in_order else 1)
            if parts and (first in crashed or time.monotonic() > deadline):
                break
            if in_order and skip and self._open_call and self._open_call[0] == first:
                rows = self._open_call[1]
            else:  # Only the shelf in which a call begins records its failures.
                failures = [] if skip else log.failures
                rows = self._run_with_retries(pack, streams, first, request, failures)
            self._open_call = (first, rows) if skip + count < rows.count else None
            parts.append(rows.cut(skip, skip + count))
            size += sum(len(parts[-1].data(column)) for column in range(rows.width))
            numbers = numbers[count:]
        return _Piece(unite(parts), size, log, self._has_leaked())

    def _run_with_retries(
        self,
        pack: Callable[[Any, int], Any],
        streams: Streams,
        number: int,
        request: _Request,
        failures: list[Failure],
    ) -> Any:
        """Draws a run again until it succeeds, and returns what `pack` makes of it."""
        attempt = 0
        while True:
            if (text := request.crashes.get((number, attempt))) is None:
                try:
                    return pack(self._run(streams, number, attempt), number)
                except (RepeatedDrawsError, UnreachableError):
                    raise
                except (Exception, SystemExit) as error:
                    if isinstance(error, SystemExit) and self._current_run is None:
                        raise  # It may come from the caller's signal handler.
                    if not _is_worth_retrying(error) or len(failures) >= request.failures_left:
                        raise self._texts.run_error(error, number, attempt) from error
                    text = self._texts.describe(error)
            failures.append(Failure(self.seed, number, attempt, self._texts.publishable(text)))
            attempt += 1

    def _run(self, streams: Streams, number: int, attempt: int) -> Any:
        """Seeds and makes one run. If it drew from an unseeded generator, it is made again."""
        current_run, key = self._current_run, (self.seed, number, attempt)
        while True:
            self.simulator.start()  # The time that this takes doesn't count as the run's.
            if current_run is not None:
                current_run[1], current_run[0] = attempt, number
            try:
                recorded = self.simulator.run(partial(streams.select, *key), self.vectorize)
            except Exception:
                if self._adopt_generators(streams):
                    continue
                raise
            finally:
                if current_run is not None:
                    current_run[0] = IDLE
            has_new_generators = self._adopt_generators(streams)
            has_seeded_torch = self.simulator.fixed_seeds.should_repeat(key, streams.torch_seed)
            if not (has_new_generators or has_seeded_torch):
                self.simulator.fixed_seeds.add(key)
                return recorded

    def _adopt_generators(self, streams: Streams) -> bool:
        """Says whether the last run made a generator or started a GPU, and seeds it from now on."""
        made = self.simulator.generators.search_after_first_run()
        streams.private = self.simulator.generators.named
        return streams.adopt_accelerators() or made

    def _has_leaked(self) -> bool:
        if (program := self.simulator.program) and program.memory_growth() > _LEAK_BYTES:
            return True
        if self._current_run is None:  # Only a child process can be replaced.
            return False
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        peak *= 1 if sys.platform == "darwin" else 1024
        self._first_peak = self._first_peak or peak
        return peak - self._first_peak > _LEAK_BYTES


def _is_worth_retrying(error: BaseException) -> bool:
    """Says whether a run may be drawn again after this error.

    A value that can't be stored is a mistake in the model. But an endless run may reach the limit
    on a trace's size before its timeout or `max_length`, and is then an ordinary failure.
    """
    return isinstance(error, OversizedRunError) or not isinstance(error, UnstorableError)
