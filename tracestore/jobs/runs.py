"""The loop that runs a model, in whichever process that is. It makes one short piece at a time."""

from __future__ import annotations

import resource
import sys
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from tracestore.errors import RepeatedDrawsError, SimulatorError, UnstorableError
from tracestore.jobs.executors.isolation import IDLE
from tracestore.redaction import without_folders
from tracestore.simulate.model.code import texts_in
from tracestore.simulate.model.files import close_files_at_exit
from tracestore.simulate.model.programs import ProgramError, UnreachableError
from tracestore.simulate.randomness.seeding import Streams, borrowed_streams
from tracestore.simulate.recording.recorder import TooLongError
from tracestore.simulate.recording.run_size import OversizedRunError
from tracestore.simulate.runner import ModelRunner
from tracestore.storage.columnar.bulk import pack_statements
from tracestore.storage.columnar.columns import make_column
from tracestore.storage.columnar.packing import Packer
from tracestore.storage.columnar.rows import Rows, Table, unite
from tracestore.storage.fs.urls import scrub
from tracestore.storage.manifest.records import Failure, origin_of

_TOGETHER = 8  # Runs that are seeded at one time.
_ERROR_LENGTH = 300
# A crash loses the piece that was being made, and progress is reported after each.
_PIECE_SECONDS = 0.5
_PIECE_BYTES = 16 << 20
#: How much a child process or a program may grow after its first run before it is replaced.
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
    """The traces for the first few numbers of a request.

    Attributes:
        leaking: The process that made it should be replaced.
        counts: The handler's.
    """

    rows: Rows
    size: int
    failures: list[Failure]
    leaking: bool
    counts: Counter[str]

    def __reduce__(self) -> tuple[Any, ...]:
        rows = self.rows
        table = [(bytes(rows.data(column)), rows.sizes(column)) for column in range(rows.width)]
        return _unpickle, (table, rows.count, rows.site_table, *self[1:])


@dataclass
class Runs:
    """A vectorized model is always called for `vectorize` traces, starting at a multiple of that
    number, so a trace doesn't depend on where a shelf or a job ends. A call has the number of its
    first trace.
    """

    simulator: ModelRunner
    seed: int
    max_failures: int
    vectorize: int | None

    def __post_init__(self) -> None:
        if self.vectorize and self.simulator.program:
            raise ValueError(f"{self.simulator.model} makes one trace a run; leave out vectorize")
        self.model = self.simulator.call.public
        self.origin = origin_of(self.seed, self.simulator.call.private)
        self._first_peak, self._in_child, self._unsearched = 0, False, False
        self._unfinished: tuple[int, Rows] | None = None
        self._texts: tuple[str, ...] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_unfinished": None}

    def piece(self, request: Request, note: memoryview | None = None) -> Piece:
        """`note` is given in a child process, whose parent reads there which run is under way."""
        if note is not None and not self._in_child:
            self._in_child = True
            close_files_at_exit(*self.simulator.roots)
        self.simulator.start()
        generators = self.simulator.generators
        if generators.is_quick:
            generators.refresh()
        piece, late = self._piece(request, note), generators.refresh()
        unsearched, self._unsearched = self._unsearched, late is None
        if not late:
            return piece
        if unsearched and self.simulator.in_workers:  # Earlier pieces are gone.
            raise RepeatedDrawsError(
                f"{self.model} made the generator {late[0].rpartition('/')[2]!r} after its first "
                "run, so workers have drawn from it before it was seeded, and may repeat one "
                "another's draws. Make it before the job begins, and write to another folder"
            )
        self._unfinished = None
        return self._piece(request, note)  # It drew from a generator that is seeded only now.

    def _piece(self, request: Request, note: memoryview | None) -> Piece:
        generators, directory = self.simulator.generators, self.simulator.directory
        failures, counts = list[Failure](), self.simulator.handler.counts
        request = request._replace(room=min(request.room, _PIECE_BYTES))
        with borrowed_streams(generators.named) as streams, directory.entered():
            make = self._calls if self.vectorize else self._runs
            rows, size, leaking = make(streams, request, failures, note)
        piece = Piece(rows, size, failures, leaking, counts.copy())
        counts.clear()
        return piece

    def _runs(
        self, streams: Streams, request: Request, failures: list[Failure], note: memoryview | None
    ) -> tuple[Rows, int, bool]:
        numbers, packer, leaking = request.numbers, Packer(), False
        crashed = {number for number, _ in request.crashes}
        deadline = time.monotonic() + _PIECE_SECONDS

        def keep(trace: Any, number: int) -> None:
            packer.add(trace, self.origin, number, check=None)

        for done, number in enumerate(numbers):
            # What came before a crash is handed over first, and so is made at most twice.
            if done and (number in crashed or time.monotonic() > deadline):
                break
            if not done % _TOGETHER:
                streams.prepare([(self.seed, n, 0) for n in numbers[done : done + _TOGETHER]])
            self._add(keep, streams, number, request, failures, note)
            leaking = not done % _TOGETHER and self._has_leaked()
            if leaking or packer.size >= request.room:
                break
        size = packer.size
        return packer.finish(), size, leaking

    def _calls(
        self, streams: Streams, request: Request, failures: list[Failure], note: memoryview | None
    ) -> tuple[Rows, int, bool]:
        assert self.vectorize is not None
        numbers, parts, size = request.numbers, list[Rows](), 0
        crashed = {number for number, _ in request.crashes}
        deadline, in_order = time.monotonic() + _PIECE_SECONDS, isinstance(numbers, range)

        def keep(made: Any, first: int) -> Rows:
            return pack_statements(made[0], made[1], self.origin, first, check=None)

        while len(numbers) and size < request.room:
            skip = numbers[0] % self.vectorize
            first, count = (
                numbers[0] - skip,
                min(self.vectorize - skip, len(numbers) if in_order else 1),
            )
            if parts and (first in crashed or time.monotonic() > deadline):
                break
            if in_order and skip and self._unfinished and self._unfinished[0] == first:
                rows = self._unfinished[1]
            else:  # The shelf in which a call begins records its failures.
                rows = self._add(keep, streams, first, request, [] if skip else failures, note)
            self._unfinished = (first, rows) if skip + count < rows.count else None
            parts.append(rows.cut(skip, skip + count))
            size += sum(len(parts[-1].data(column)) for column in range(rows.width))
            numbers = numbers[count:]
        return unite(parts), size, self._has_leaked()

    def error(self, what: str, number: int, attempt: int) -> SimulatorError:
        """Returns the error for a failed run that can't be drawn again."""
        past = ", one failure more than max_failures allows" if self.max_failures else ""
        where = f"trace {number}"
        if self.vectorize:
            last = number + self.vectorize - 1
            where = f"the call for traces {number} to {last} of seed {self.seed}"
        recipe = self._recipe(number, attempt)
        return SimulatorError(f"{self.model} {what} in {where}{past}; {recipe}")

    def _add(
        self,
        keep: Callable[[Any, int], Any],
        streams: Streams,
        number: int,
        request: Request,
        failures: list[Failure],
        note: memoryview | None,
    ) -> Any:
        """Draws a run again until it succeeds, and returns what `keep` makes of it."""
        attempt = 0
        while True:
            if (text := request.crashes.get((number, attempt))) is None:
                try:
                    return keep(self._run(streams, number, attempt, note), number)
                except UnstorableError as error:
                    # An endless run may reach a limit before its timeout or max_length.
                    if not isinstance(error, OversizedRunError) or len(failures) >= request.spare:
                        advice = self._advice(error)
                        recipe = self._recipe(number, attempt)
                        raise UnstorableError(f"{error}{advice}; {recipe}") from error
                    text = str(error)
                except (RepeatedDrawsError, UnreachableError):
                    raise
                except (Exception, SystemExit) as error:
                    if isinstance(error, SystemExit) and note is None:
                        raise  # It may come from the caller's signal handler.
                    what, text = self._describe(error)
                    if len(failures) >= request.spare:
                        raise self.error(what + self._advice(error), number, attempt) from error
            failures.append(Failure(self.seed, number, attempt, self._publishable(text)))
            attempt += 1

    def _run(self, streams: Streams, number: int, attempt: int, note: memoryview | None) -> Any:
        """A run that turns out to have drawn from an unseeded generator is made again, also if
        it failed."""
        while True:
            self.simulator.start()  # The time that this takes isn't the run's.
            if note is not None:
                note[1], note[0] = attempt, number
            try:
                reseed = partial(streams.select, self.seed, number, attempt)
                trace = self.simulator.run(reseed, self.vectorize)
            except Exception:
                if self._adopt_generators(streams):
                    continue
                raise
            finally:
                if note is not None:
                    note[0] = IDLE
            run, check = (self.seed, number, attempt), self.simulator.fixed_seeds
            if not self._adopt_generators(streams) | check.should_repeat(run, streams.torch_seed):
                check.add(run)
                return trace

    def _adopt_generators(self, streams: Streams) -> bool:
        """Says whether the last run made a generator or started an accelerator."""
        made = self.simulator.generators.search_after_first_run()
        streams.private = self.simulator.generators.named
        return streams.adopt_accelerators() or made

    def _publishable(self, failure: str) -> str:
        """Returns the text of a failure without credentials, the model's texts and folders."""
        if self._texts is None:
            self._texts = tuple(texts_in(self.simulator.roots))
        for url in ("", *(text for text in self._texts if "://" in text)):
            failure = scrub(failure, url, {"texts": self._texts})
        failure = without_folders(failure)
        if self.simulator.program and len(failure) > _ERROR_LENGTH:  # Its last words matter most.
            return f"{failure[: _ERROR_LENGTH // 3]}...{failure[3 - _ERROR_LENGTH * 2 // 3 :]}"
        return failure[:_ERROR_LENGTH]

    def _has_leaked(self) -> bool:
        if (program := self.simulator.program) and program.memory_growth() > _LEAK_BYTES:
            return True
        if not self._in_child:
            return False
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        peak *= 1 if sys.platform == "darwin" else 1024
        self._first_peak = self._first_peak or peak
        return peak - self._first_peak > _LEAK_BYTES

    def _describe(self, error: BaseException) -> tuple[str, str]:
        """What the model did, and the text of the failure's record."""
        if isinstance(error, SystemExit):
            text = f"called sys.exit({', '.join(map(repr, error.args))})"
            what = text[:_ERROR_LENGTH]
        elif isinstance(error, TooLongError):
            limit = "max_length=" if self.simulator.max_length else ""
            what = text = f"made more than {limit}{error.args[0]:,} choices"
        elif isinstance(error, ProgramError):
            what = text = str(error)
        else:
            text = f"{type(error).__name__}: {error}"
            what = f"raised {text[:_ERROR_LENGTH]}"
        return what, text

    def _advice(self, error: BaseException) -> str:
        endless = isinstance(error, TooLongError | OversizedRunError | RecursionError | MemoryError)
        if endless or "number of variables" in str(error):
            return self.inflation_advice()
        return ""

    def inflation_advice(self) -> str:
        """Returns advice on a run that didn't end, or empty text if the prior isn't inflated."""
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
        options += [f"vectorize={self.vectorize}"] * bool(self.vectorize)
        options += ["prune=False"] * (not self.simulator.prune)
        which = "the first try of that trace" if attempt else "that run"
        return f"to repeat {which}: tracestore.OnlineDataset(model, {', '.join(options)})[{number}]"


def _unpickle(columns: list[Any], count: int, site_table: Any, *rest: Any) -> Piece:
    table = Table(enumerate(make_column(data, sizes) for data, sizes in columns))
    return Piece(Rows.of(table, count, site_table), *rest)
