"""Describes the failed runs of a model, for error messages and for a dataset's records."""

from __future__ import annotations

from dataclasses import dataclass

from tracestore.errors import SimulatorError, TraceStoreError, UnstorableError
from tracestore.jobs.executors.isolation import CrashError
from tracestore.lazy import cached_property
from tracestore.redaction import without_folders
from tracestore.simulate.model.code import texts_in
from tracestore.simulate.model.programs import ProgramError
from tracestore.simulate.recording.recorder import TooLongError
from tracestore.simulate.recording.run_size import OversizedRunError
from tracestore.simulate.runner import ModelRunner
from tracestore.storage.fs.urls import scrub

_ERROR_LENGTH = 300
_INFLATION_ADVICE = (
    " (prior inflation makes all categories equally likely, so a grammar or loop that ends under "
    "the prior may never end; turn it off, or set max_length and max_failures to draw such runs "
    "again)"
)


@dataclass
class FailureTexts:
    """Describes the failures of one simulation. The fields are the arguments of `Simulation`."""

    simulator: ModelRunner
    seed: int
    max_failures: int
    vectorize: int | None

    def describe(self, error: BaseException) -> str:
        """Returns the text with which a run that raised this error is recorded as failed."""
        return self._known_failure(error) or f"{type(error).__name__}: {error}"

    def publishable(self, failure: str) -> str:
        """Returns a failure's message without credentials, folders or text that the model holds."""
        for url in ("", *(text for text in self._secrets if "://" in text)):
            failure = scrub(failure, url, {"texts": self._secrets})
        failure = without_folders(failure)
        if self.simulator.program and len(failure) > _ERROR_LENGTH:  # Its last words matter most.
            return f"{failure[: _ERROR_LENGTH // 3]}...{failure[3 - _ERROR_LENGTH * 2 // 3 :]}"
        return failure[:_ERROR_LENGTH]

    def run_error(self, error: BaseException, number: int, attempt: int) -> TraceStoreError:
        """Returns the error that ends a job, for a run that raised and isn't drawn again."""
        advice = _INFLATION_ADVICE if self.simulator.inflates and _may_be_endless(error) else ""
        if isinstance(error, UnstorableError):
            return UnstorableError(f"{error}{advice}; {self._how_to_repeat(number, attempt)}")
        what = self._known_failure(error) or f"raised {self.describe(error)[:_ERROR_LENGTH]}"
        if isinstance(error, SystemExit):  # Its argument may be a long message.
            what = what[:_ERROR_LENGTH]
        return self._error(what + advice, number, attempt)

    def crash_error(self, crash: CrashError) -> SimulatorError:
        """Returns the error that ends a job, for a crash or timeout that isn't drawn again."""
        if crash.run is None:
            return SimulatorError(
                f"the process of {self.simulator.call.public} {crash.how} while the model wasn't "
                "running; finished shelves stay, and the same command continues from them"
            )
        advice = _INFLATION_ADVICE if self.simulator.inflates and crash.timed_out else ""
        return self._error(crash.how + advice, *crash.run)

    @cached_property
    def _secrets(self) -> tuple[str, ...]:
        return tuple(texts_in(self.simulator.roots))

    def _known_failure(self, error: BaseException) -> str | None:
        """Returns what the model did, as in "called sys.exit(1)", or None if it merely raised."""
        if isinstance(error, SystemExit):
            return f"called sys.exit({', '.join(map(repr, error.args))})"
        if isinstance(error, TooLongError):
            limit = "max_length=" if self.simulator.max_length else ""
            return f"made more than {limit}{error.args[0]:,} choices"
        return str(error) if isinstance(error, ProgramError | OversizedRunError) else None

    def _error(self, what: str, number: int, attempt: int) -> SimulatorError:
        where = f"trace {number}"
        if self.vectorize:
            last = number + self.vectorize - 1
            where = f"the call for traces {number} to {last} of seed {self.seed}"
        past = ", one failure more than max_failures allows" if self.max_failures else ""
        advice = self._how_to_repeat(number, attempt)
        return SimulatorError(f"{self.simulator.call.public} {what} in {where}{past}; {advice}")

    def _how_to_repeat(self, number: int, attempt: int) -> str:
        options = [f"{number + 1}, seed={self.seed}"]
        if self.simulator.args:
            options.append("args=...")
        if self.simulator.kwargs:
            options.append("kwargs=...")
        for name, value in self.simulator.handler.options().items():
            if value:
                options.append(f"{name}={'True' if value is True else '...'}")
        if self.vectorize:
            options.append(f"vectorize={self.vectorize}")
        if not self.simulator.prune:
            options.append("prune=False")
        which = "the first try of that trace" if attempt else "that run"
        return f"to repeat {which}: tracestore.OnlineDataset(model, {', '.join(options)})[{number}]"


def _may_be_endless(error: BaseException) -> bool:
    """Says whether an error is one that a run which never ends would meet."""
    kinds = TooLongError | OversizedRunError | RecursionError | MemoryError
    return isinstance(error, kinds) or "number of variables" in str(error)
