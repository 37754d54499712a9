"""Models that are programs of their own, and run in another process."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from tracestore.errors import SimulatorError
from tracestore.simulate.recording.recorder import Recorder


class ProgramError(SimulatorError):
    """A program has failed in one run. The text says what it did, as in "exited with status 1"."""


class UnreachableError(SimulatorError):
    """A program can't be started or reached. No run has failed, and none is drawn again."""


class Program(ABC):
    """A runner that owns a process. Jobs start it outside any run's time limit, and stop it."""

    #: Whether a new process would repeat none of this one's draws, or None until that is known.
    can_restart: bool | None = None

    @abstractmethod
    def __call__(self, recorder: Recorder, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        """Makes one run, and starts the process for that if necessary."""

    @abstractmethod
    def start(self) -> object:
        """Starts the process unless it is running."""

    @abstractmethod
    def stop(self) -> None:
        """Ends the process if it is running."""

    @abstractmethod
    def memory_growth(self) -> int:
        """Returns by how many bytes the process has grown since this was first asked."""
