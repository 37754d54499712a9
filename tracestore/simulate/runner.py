"""A model with its arguments, ready to be run for traces."""

from __future__ import annotations

import importlib
import inspect
import os
import secrets
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from tracestore.arguments import whole_number
from tracestore.lazy import cached_property
from tracestore.simulate.model.directory import WorkingDirectory
from tracestore.simulate.model.identity import Call, describe_call
from tracestore.simulate.model.programs import Program
from tracestore.simulate.model.reach import reachable
from tracestore.simulate.randomness.fixed_seeds import FixedSeedCheck
from tracestore.simulate.randomness.generators import PrivateGenerators
from tracestore.simulate.recording.recorder import Recorder, unrecorded_error
from tracestore.simulate.recording.run_size import OversizedRunError, StopRun
from tracestore.simulate.recording.vectorized import VectorizedRecorder
from tracestore.simulate.values.handlers import Handler
from tracestore.simulate.values.proposals import handler_for
from tracestore.trace import limits
from tracestore.trace.distributions import codecs
from tracestore.trace.rounding import RoundingCheck
from tracestore.trace.site import Site
from tracestore.trace.trace import Trace
from tracestore.trace.variable import site_of

#: For each framework, the plug-in that runs its models. One is loaded only once the program has
#: imported the framework. It has `runner(model)`, which returns a Runner, or None for a model that
#: isn't its own, and may have any of these:
#:   check_parallel(model)  raises if workers can't share the model
#:   check_empty(model)     raises if a run without variables means that the model was misused
#:   wrapped(model)         lists what a wrapper holds, to tell it from others of its class
#:   export_state(model)    returns the global state that models read, as bytes
#:   adopt_state(state, override)  installs such state in another process
#:   CODECS                 the codecs that importing the plug-in registers
_PLUGINS = {
    "pyprob": "tracestore.interop.pyprob.models",
    "tracestore.interop.ppx.simulator": "tracestore.interop.ppx.simulator",
    "pyro": "tracestore.interop.pyro.models",  # It takes any callable, so it comes last.
}

#: A random token that tells this process from one with the same process id on another machine.
_PROGRAM = secrets.token_hex(8)

#: A function that runs the model once with some arguments, reports to the recorder and returns the
#: result. It may have a method `check_single_run(args, kwargs)`, which `record` calls afterwards.
Runner = Callable[[Recorder, tuple[Any, ...], Mapping[str, Any]], Any]


class RepeatRun(Exception):
    """Asks for a run to be made again, after a runner changed global state that it had read."""


@dataclass
class ModelRunner:
    """Runs a model of any supported framework, and returns what each run recorded.

    Attributes:
        handler: Decides where the values of the choices come from.
        prune: Whether to record only what training needs.
        max_length: The most choices that a run may make, or None for the default limit.
        tags: Values to add to every trace, by name.
        roots: The model and its arguments, from which searches for generators and files start.
        program: The model's process, if the model is a program of its own.
        in_workers: Whether worker processes run the model.
        has_recorded: Whether any run has recorded a variable.
    """

    model: Any
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    handler: Handler = field(default_factory=Handler)
    prune: bool = True
    max_length: int | None = None
    tags: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not isinstance(self.args, tuple | list):
            raise TypeError(f"args must be a tuple, not a {type(self.args).__name__}")
        if inspect.isgeneratorfunction(self.model) or inspect.iscoroutinefunction(self.model):
            raise TypeError("the model must be a plain function: calling this one doesn't run it")
        self.args, self.kwargs = tuple(self.args), dict(self.kwargs)
        if self.max_length is not None:
            self.max_length = whole_number("max_length", self.max_length)
        if not isinstance(self.tags, Mapping) or not all(isinstance(n, str) for n in self.tags):
            raise TypeError(f"tags must be a dict of values by name, not {self.tags!r}")
        self.inflates = bool(self.handler.options().get("prior_inflation"))
        # Inflation can make a run endless, and no trace could hold more choices than this.
        self._most_choices = self.max_length or (limits.VARIABLES if self.inflates else None)
        self.roots = self.model, self.args, self.kwargs
        self.generators = PrivateGenerators(*self.roots)
        self.directory = WorkingDirectory()
        self.has_recorded = False
        self.in_workers = False
        self.fixed_seeds, self._rounding = FixedSeedCheck(), RoundingCheck()
        self._other_threads: set[threading.Thread] = set()
        self._states: dict[str, bytes] = {}  # Kept until each framework is imported here.
        self._choose_runner()
        if self._runner is None and not callable(self.model):
            raise TypeError(f"the model must be callable, not a {type(self.model).__name__}")
        if self.program and (self.args or self.kwargs):
            raise TypeError(f"{self.model} takes no args or kwargs; put them in its command")

    @cached_property
    def call(self) -> Call:
        """The description of the model and its arguments, as they were when it was first asked."""
        inner = (each for wrapped in _hooks("wrapped") for each in wrapped(self.model))
        return describe_call(self.model, (*inner, *self.args), self.kwargs)

    def variant(self, handler: Handler, seeding: int) -> ModelRunner:
        """Returns a runner of the same model, with another handler.

        Args:
            handler: Decides where the values of the choices come from.
            seeding: The version of the scheme that seeds the model's own generators.
        """
        other = replace(self, handler=handler)
        other.call, other.in_workers, other.generators.version = self.call, self.in_workers, seeding
        other._states, other._modules = dict(self._states), 0
        return other

    def check_parallel(self) -> None:
        """Notes that workers will run the model, and raises if they can't."""
        for check in _hooks("check_parallel"):
            check(self.model)
        self.in_workers = True

    def can_move(self) -> bool:
        """Says whether another process may run the model."""
        try:
            for check in _hooks("check_parallel"):
                check(self.model)
        except (TypeError, ValueError):
            return False
        return True

    def start(self) -> None:
        """Starts the model's process, if it is a program of its own that isn't running."""
        if self.program:
            self.program.start()

    def run(self, reseed: Callable[[], None] = lambda: None, count: int | None = None) -> Any:
        """Runs the model once.

        Args:
            reseed: Is called just before the model, and again if the run has to be repeated.
            count: The number of traces, if the model is vectorized.

        Returns:
            The Trace, or for a vectorized model its statements and the log weight of each row.
        """
        try:
            return self._run(reseed, count)
        except StopRun as stop:
            problem = str(stop)
        # Raised out here, the error doesn't keep the run's frames and values alive.
        raise OversizedRunError(problem)

    def _run(self, reseed: Callable[[], None], count: int | None) -> Any:
        if self._modules != len(sys.modules):
            self._choose_runner()
        reseed()
        options = self.handler, self.prune, self._most_choices, self._rounding
        recorder = Recorder(*options) if count is None else VectorizedRecorder(count, *options)
        args = self.args if count is None else (count, *self.args)
        try:
            with recorder:
                if self._runner is None:
                    result = self.model(*args, **self.kwargs)
                else:
                    result = self._runner(recorder, args, self.kwargs)
        except RepeatRun:
            return self.run(reseed, count)
        if recorder.size.problem:  # The model has caught what was meant to stop it.
            raise StopRun(recorder.size.problem)
        if self._modules != len(sys.modules):
            # A model that imports its framework on its first call has just run unobserved.
            unobserved = self._runner is None
            self._choose_runner()
            if unobserved and self._runner is not None:
                return self.run(reseed, count)
        if recorder.unrecorded:
            self._refuse_other_threads(recorder)
        if not (recorder.variables or count):
            for check in _hooks("check_empty"):
                check(self.model)
        return recorder.finish(result, self.tags)

    def _refuse_other_threads(self, recorder: Recorder) -> None:
        """Raises if a thread that the model started, or holds, has made a statement."""
        for thread in recorder.unrecorded.keys() - self._other_threads - {threading.main_thread()}:
            held = reachable(self.roots, (threading.Thread,))[0]
            if thread not in recorder.threads or thread in held:
                raise unrecorded_error(recorder.unrecorded[thread], "thread")
            self._other_threads.add(thread)

    def run_once(self) -> Trace:
        """Makes a single run, with the extra check that a framework needs when there are no other
        runs to compare it with."""
        check = getattr(self._runner, "check_single_run", None)
        trace = self.run()
        if check is not None:
            check(self.args, self.kwargs)
        return trace

    def _choose_runner(self) -> None:
        """Finds the plug-in that runs the model, among the frameworks that are imported now."""
        plugins = _plugins()
        for name in self._states.keys() & plugins.keys():
            # In a worker, the framework's global state is left over from earlier work, and is
            # replaced. In any other process it belongs to the user, and is kept.
            plugins[name].adopt_state(self._states.pop(name), override=self.in_workers)
        runners = (plugin.runner(self.model) for plugin in plugins.values())
        self._runner: Runner | None = next(filter(None, runners), None)
        self.program = self._runner if isinstance(self._runner, Program) else None
        self._modules = len(sys.modules)

    def __reduce__(self) -> tuple[Any, ...]:
        values = tuple(getattr(self, each.name) for each in fields(self))
        kept = {"call": self.call, "generators": self.generators, "in_workers": self.in_workers}
        # Nothing here makes a worker import a framework: a plain model may run without it.
        plugins = _plugins()
        theirs = [codec for plugin in plugins.values() for codec in getattr(plugin, "CODECS", ())]
        added = [codec for codec in codecs.added_codecs() if codec not in theirs]
        states = {
            name: plugin.export_state(self.model)
            for name, plugin in plugins.items()
            if hasattr(plugin, "export_state")
        }
        states |= self._states
        return _unpickle_runner, (added, values, kept, _process(), states)


def record(
    model: Callable[..., Any],
    *,
    args: tuple[Any, ...] = (),
    kwargs: Mapping[str, Any] | None = None,
    prior_inflation: bool = False,
    prune: bool = True,
) -> Trace:
    """Runs a model once, on the caller's random state, and returns its trace.

    Args:
        model: A function that calls `sample` and `observe`, a Pyro model or a `pyprob.Model`.
        args, kwargs: The arguments of the model.
        prior_inflation: Whether to draw controlled Normal and Categorical choices from wider
            distributions, and weight the trace to correct for it.
        prune: If false, the trace also keeps uncontrolled choices, the distributions of
            observations, log-probabilities and the model's result.

    Returns:
        The run's `Trace`. It isn't stored, so its `id` is None.

    Example:
        >>> import tracestore as ts
        >>> from torch.distributions import Normal
        >>> def model():
        ...     ts.observe("y", Normal(ts.sample("x", Normal(0.0, 1.0)), 1.0))
        >>> trace = ts.record(model)
        >>> trace.length_controlled, trace["y"].shape
        (1, torch.Size([]))
    """
    trace = ModelRunner(model, args, kwargs or {}, handler_for(prior_inflation), prune).run_once()
    warn_of_unknown_families(map(site_of, trace.variables), set())
    return trace


def stop_program(model: Any) -> None:
    """Ends a model's process, if it is a program of its own. A later run starts another."""
    for plugin in _plugins().values():
        if isinstance(runner := plugin.runner(model), Program):
            runner.stop()


def warn_of_unknown_families(sites: Iterable[Site], warned: set[str]) -> None:
    """Warns once for each family without a codec that isn't in `warned` yet."""
    for site in sites:
        form = site.distribution
        if form is not None and form[0] == "opaque" and form[1] not in warned:
            warned.add(form[1])
            warnings.warn(
                f"{form[1]} at {site.address!r} has no codec: its name and values are kept, "
                "but not its parameters; see tracestore.register_codec",
                stacklevel=2,
            )


def _plugins() -> dict[str, Any]:
    present = (name for name in _PLUGINS if sys.modules.get(name) is not None)
    return {name: importlib.import_module(_PLUGINS[name]) for name in present}


def _hooks(name: str) -> list[Any]:
    return [getattr(plugin, name) for plugin in _plugins().values() if hasattr(plugin, name)]


def _process() -> tuple[str, int]:
    return _PROGRAM, os.getpid()


def _unpickle_runner(
    added: list[codecs.Codec],
    values: tuple[Any, ...],
    kept: dict[str, Any],
    sender: tuple[str, int],
    states: dict[str, bytes],
) -> ModelRunner:
    simulator = ModelRunner(*values)
    # The user's codecs are installed after those of the plug-ins, which they may replace.
    codecs.install_codecs(added)
    # A thread of the sending process keeps the original state, such as Pyro's params, since an
    # optimizer may refer to it.
    if sender != _process():
        simulator._states, simulator._modules = states, 0
    vars(simulator).update(kept)
    return simulator
