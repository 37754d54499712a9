"""Defines `Simulator`, the model that runs a PPX program.

The functions `runner` and `wrapped` make this module a plug-in of `simulate.runner`.
"""

from __future__ import annotations

import os
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from tracestore.interop.ppx import runs
from tracestore.interop.ppx.process import PLACEHOLDER, Process
from tracestore.simulate.model.programs import Program
from tracestore.simulate.recording.recorder import Recorder, active_recorder
from tracestore.simulate.values.handlers import Handler
from tracestore.trace.rounding import RoundingCheck

Word = str | os.PathLike[str]


class Simulator:
    """Makes a model of a program that speaks PPX, such as one that is built on pyprob_cpp.

    Every process that runs the model starts its own copy of the program on first use, and stops it
    on exit. The traces have the same addresses and structures as with pyprob's `RemoteModel`.
    Choices and observations are stored as float32, and a scalar has the shape [1].

        model = Simulator(["./sim", "{address}"])
        tracestore.save_dataset(model, "traces", 100_000, workers=8, timeout=60)

    Args:
        command: The program and its arguments, as a list, which is run without a shell. `{address}`
            is replaced by the ZeroMQ address that the program must serve.
        cwd: The folder in which the program runs. The default is the current one.
        env: Variables to add to the program's environment. `{address}` may be in one of these
            instead of in the command.
    """

    def __init__(
        self,
        command: Sequence[Word],
        *,
        cwd: Word | None = None,
        env: Mapping[str, Word] | None = None,
    ) -> None:
        if isinstance(command, str | os.PathLike) or not command:
            raise TypeError(
                f"command must be a list of words, such as ['./sim', '{PLACEHOLDER}'], "
                f"not {command!r}"
            )
        self.command = [os.fspath(word) for word in command]
        self.cwd = None if cwd is None else os.path.abspath(cwd)
        self.env = {name: os.fspath(value) for name, value in (env or {}).items()}
        if not any(PLACEHOLDER in text for text in (*self.command, *self.env.values())):
            raise ValueError(
                f"the command {self.command} lacks {PLACEHOLDER}, which tells the simulator what "
                "ZeroMQ address to serve"
            )

    def __call__(self) -> torch.Tensor | None:
        """Runs the program once, and returns its result as a float64 tensor, or None.

        Called within a model, it adds its statements to that model's trace.
        """
        recorder = active_recorder() or Recorder(Handler(), True, None, RoundingCheck())
        return _program_of(self)(recorder, (), {})

    def __repr__(self) -> str:
        return f"Simulator({self.command})"


# Jobs and pickles name the class by its public module.
Simulator.__module__ = "tracestore.interop.ppx"


class _Program(Program):
    """Holds the process of one `Simulator`, and replaces it after a run that didn't end."""

    def __init__(self, model: Simulator) -> None:
        self._arguments = model.command, model.cwd, model.env
        self._process: Process | None = None

    def __call__(self, recorder: Recorder, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        process = self.start()
        try:
            process.trim_output()
            return runs.run(process, recorder)
        except BaseException:
            self.stop()  # PPX has no message that ends a run early.
            raise

    def start(self) -> Process:
        if self._process is None or not self._process.is_running:
            self._process = Process(*self._arguments)
        return self._process

    def stop(self) -> None:
        if self._process is not None:
            self._process.stop()

    def memory_growth(self) -> int:
        return self._process.memory_growth() if self._process and self._process.is_running else 0


#: The running programs are kept outside the models, because a model is pickled and its attributes
#: describe a job.
_programs: weakref.WeakKeyDictionary[Simulator, _Program] = weakref.WeakKeyDictionary()


def _program_of(model: Simulator) -> _Program:
    if model not in _programs:
        _programs[model] = _Program(model)
        weakref.finalize(model, _programs[model].stop)
    return _programs[model]


def runner(model: Any) -> Program | None:
    """Returns the program that runs a `Simulator`, or None for any other model."""
    return _program_of(model) if isinstance(model, Simulator) else None


def wrapped(model: Any) -> list[Any]:
    """Returns what identifies a simulator in a job, which is its command.

    The folder and the environment are left out, since they may differ between tasks.
    """
    return [model.command] if isinstance(model, Simulator) else []
