"""Numbered runs of a simulator. Run n of a seed is the same trace wherever it is made."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from tracestore.errors import SimulatorError, UnstorableError
from tracestore.jobs.executors.engine import advance
from tracestore.simulate.generators import private_generators
from tracestore.simulate.seeding import Streams, borrowed_streams
from tracestore.simulate.simulator import Simulator
from tracestore.storage import checksummed_json
from tracestore.storage.columnar.packing import Packer
from tracestore.storage.columnar.rows import Rows
from tracestore.storage.manifest.records import Failure
from tracestore.storage.shelf.writer import CHUNK_BYTES

_TOGETHER = 8  # Runs that are seeded, and reported as done, at one time.
_ERROR_LENGTH = 300


@dataclass
class Simulation:
    """
    Attributes:
        model: The model's description, which with the seed is the origin of the traces' ids.
        max_failures: How many runs that raise may be drawn again. They are kept in `failures`.
    """

    simulator: Simulator
    model: str
    seed: int
    max_failures: int = 0
    failures: list[Failure] = field(default_factory=list)

    def chunks(
        self, numbers: Sequence[int], chunk_bytes: int | None = CHUNK_BYTES
    ) -> Iterator[Rows]:
        """The traces with these numbers, in pieces of about `chunk_bytes`, or else in one."""
        origin = int(checksummed_json.digest([self.seed, self.model]), 16)
        call = (self.simulator.model, self.simulator.args, self.simulator.kwargs)
        private, packer, done = private_generators(*call), Packer(), 0
        while True:
            with borrowed_streams(private) as streams:
                for at in range(done, len(numbers)):
                    if not len(packer) % _TOGETHER:
                        streams.prepare([(self.seed, n, 0) for n in numbers[at : at + _TOGETHER]])
                    self._add(packer, streams, origin, numbers[at])
                    if not len(packer) % _TOGETHER:
                        advance(_TOGETHER)
                    if chunk_bytes is not None and packer.size >= chunk_bytes:
                        break
            advance(len(packer) % _TOGETHER)
            done += len(packer)
            yield packer.finish()
            if done == len(numbers):
                return

    def _add(self, packer: Packer, streams: Streams, origin: int, number: int) -> None:
        attempt = 0
        while True:
            try:
                trace = self.simulator.run(partial(streams.select, self.seed, number, attempt))
                packer.add(trace, origin, number, check=None)
                return
            except UnstorableError as error:
                raise UnstorableError(f"{error}; {self._recipe(number, attempt)}") from error
            except Exception as error:
                text = f"{type(error).__name__}: {error}"[:_ERROR_LENGTH]
                if len(self.failures) >= self.max_failures:
                    raise SimulatorError(self._failed(text, number, attempt)) from error
                self.failures.append(Failure(self.seed, number, attempt, text))
                attempt += 1

    def _failed(self, error: str, number: int, attempt: int) -> str:
        past = ", one failure more than max_failures allows" if self.max_failures else ""
        return (
            f"{self.model} raised {error} in trace {number}{past}; {self._recipe(number, attempt)}"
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
