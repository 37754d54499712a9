"""A model with its arguments, ready to be run for traces."""

from __future__ import annotations

import importlib
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tracestore.trace import codecs
from tracestore.trace.naming import describe_call
from tracestore.trace.recording import Recorder
from tracestore.trace.site import Site
from tracestore.trace.trace import Trace

#: For each framework, the plug-in that runs its models. One is loaded only once the program has
#: imported the framework. It has `runner(model)`, which returns a Runner, or None for a model that
#: isn't its own, and may have `check_parallel(model)`, which raises if workers can't share it.
_PLUGINS = {
    "pyprob": "tracestore.interop.pyprob.models",
    "pyro": "tracestore.interop.pyro.models",
}

#: Runs the model once with these arguments, reports to the recorder and returns the result.
Runner = Callable[[Recorder, tuple[Any, ...], Mapping[str, Any]], Any]


@dataclass
class Simulator:
    model: Any
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    prior_inflation: bool = False
    prune: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.args, tuple | list):
            raise TypeError(f"args must be a tuple, not a {type(self.args).__name__}")
        if not isinstance(self.prior_inflation, bool):
            raise TypeError(f"prior_inflation must be True or False, not {self.prior_inflation!r}")
        self.args, self.kwargs = tuple(self.args), dict(self.kwargs)
        self._choose_runner()
        if self._runner is None and not callable(self.model):
            raise TypeError(f"the model must be callable, not a {type(self.model).__name__}")

    def describe(self) -> str:
        return describe_call(self.model, self.args, self.kwargs)

    def check_parallel(self) -> None:
        """Raises if the model can't be run by several workers."""
        for plugin in _plugins():
            if hasattr(plugin, "check_parallel"):
                plugin.check_parallel(self.model)

    def run(self, reseed: Callable[[], None] = lambda: None) -> Trace:
        """One run. `reseed` is called just before the model."""
        reseed()
        with Recorder(self.prior_inflation, self.prune) as recorder:
            if self._runner is None:
                result = self.model(*self.args, **self.kwargs)
            else:
                result = self._runner(recorder, self.args, self.kwargs)
        if self._modules != len(sys.modules):
            # A model that imports its framework on its first call has just run unobserved.
            unobserved = self._runner is None
            self._choose_runner()
            if unobserved and self._runner is not None and not recorder.variables:
                return self.run(reseed)
        return recorder.finish(result)

    def _choose_runner(self) -> None:
        runners = (plugin.runner(self.model) for plugin in _plugins())
        self._runner: Runner | None = next(filter(None, runners), None)
        self._modules = len(sys.modules)

    def __reduce__(self) -> tuple[Any, ...]:
        call = (self.model, self.args, self.kwargs, self.prior_inflation, self.prune)
        return _arrive, (codecs.added_codecs(), call)


def record(
    model: Callable[..., Any],
    *,
    args: tuple[Any, ...] = (),
    kwargs: Mapping[str, Any] | None = None,
    prior_inflation: bool = False,
    prune: bool = True,
) -> Trace:
    """Runs a model once, on the caller's random state, and returns its trace."""
    trace = Simulator(model, args, kwargs or {}, prior_inflation, prune).run()
    warn_of_unknown_families((variable._site for variable in trace.variables), set())
    return trace


def warn_of_unknown_families(sites: Iterable[Site], told: set[str]) -> None:
    """Warns once for each family without a codec that isn't in `told` yet."""
    for site in sites:
        form = site.distribution
        if form is not None and form[0] == "opaque" and form[1] not in told:
            told.add(form[1])
            warnings.warn(
                f"{form[1]} at {site.address!r} has no codec: its name and values are kept, "
                "but not its parameters; see tracestore.register_codec",
                stacklevel=2,
            )


def _plugins() -> list[Any]:
    return [importlib.import_module(path) for name, path in _PLUGINS.items() if name in sys.modules]


def _arrive(added: list[codecs.Codec], call: tuple[Any, ...]) -> Simulator:
    codecs.install_codecs(added)
    return Simulator(*call)
