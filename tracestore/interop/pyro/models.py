"""Records Pyro models. This module is a plug-in of `simulate.runner`.

A Pyro model can't be told from any other function. So once Pyro is imported, every callable runs
under the listener, which costs almost nothing if it makes no Pyro statement.
"""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Mapping
from functools import partial
from itertools import islice
from typing import Any

import pyro
from pyro.poutine.runtime import _PYRO_STACK

from tracestore.interop.pyro.families import CODECS
from tracestore.interop.pyro.listener import Listener
from tracestore.interop.pyro.observations import ObservationCheck
from tracestore.interop.pyro.params import adopt_state, export_state, reinitialize
from tracestore.interop.pyro.trials import RunTrial, TrialHandler
from tracestore.simulate.recording.recorder import Recorder
from tracestore.simulate.runner import RepeatRun, Runner

__all__ = ["CODECS", "adopt_state", "export_state", "runner"]

_RUNS_WITHOUT_OBSERVATION = 10
#: `record` compares a model's first runs with a trial run, and after that one run per interval.
_FIRST_RECORDED, _RECORD_INTERVAL = 2, 100

#: How often `record` has run each model, by its code or else its class.
_recorded: Counter[Any] = Counter()


def runner(model: Any) -> Runner | None:
    """Returns the function that records one run of a model, or None if the model isn't callable."""
    return _Runner(model) if callable(model) else None


class _Runner:
    """Runs one model, and makes the checks that need to compare its runs."""

    def __init__(self, model: Any) -> None:
        self._model, self._observations = model, ObservationCheck()
        self._runs, self._conditioned = 0, False
        #: The params whose new initial values caused the current run to be repeated.
        self._reinitialized: set[str] = set()

    def __call__(self, recorder: Recorder, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        listener, known = Listener(recorder, self._observations), len(pyro.get_param_store())
        if isinstance(recorder.handler, TrialHandler):
            return self._listen(listener, args, kwargs)
        try:
            result = self._listen(listener, args, kwargs)
        except Exception:
            self._check_params(listener, known, recorder, self._trials(args, kwargs))
            raise
        if listener.has_sample or listener.params:
            self._check_params(listener, known, recorder, self._trials(args, kwargs))
        if listener.has_sample:
            self._observations.end_run(recorder.variables, self._trials(args, kwargs))
            self._count_run(listener.conditioned or recorder.observed)
        listener.end_run()
        return result

    def check_single_run(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        """Checks a run from `record` against a trial run, since no other run will follow."""
        if self._conditioned:
            key = getattr(self._model, "__code__", type(self._model))
            if (count := _recorded[key]) < _FIRST_RECORDED or count % _RECORD_INTERVAL == 0:
                self._observations.check_first_run(count, self._trials(args, kwargs))
            _recorded[key] += 1

    def _listen(self, listener: Listener, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        # Pyro's `with` requires the handler to be on top of the stack when it exits. But threads
        # share that stack, and other threads may be recording models that have nothing to do with
        # Pyro.
        _PYRO_STACK.append(listener)
        try:
            return self._model(*args, **kwargs)
        except BaseException:
            # A sequential plate that the error cut short is still on the stack.
            if listener.has_sample:
                del _PYRO_STACK[_PYRO_STACK.index(listener) + 1 :]
            raise
        finally:
            _PYRO_STACK.remove(listener)

    def _trials(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> RunTrial:
        return partial(TrialHandler.run, model=self._model, args=args, kwargs=kwargs)

    def _check_params(
        self, listener: Listener, known: int, recorder: Recorder, run_trial: RunTrial
    ) -> None:
        """Raises RepeatRun if the run created params with random initial values.

        `known` is the number of params that existed before the run.
        """
        store = pyro.get_param_store()
        if (listener.has_sample or listener.params) and len(store) > known:
            made = [n for n in islice(store.keys(), known, None) if n not in self._reinitialized]
            if made and reinitialize(made, listener.params, recorder.variables, run_trial):
                self._reinitialized.update(made)
                raise RepeatRun
        self._reinitialized.clear()

    def _count_run(self, conditioned: bool) -> None:
        self._runs, self._conditioned = self._runs + 1, self._conditioned or conditioned
        if self._runs == _RUNS_WITHOUT_OBSERVATION and not self._conditioned:
            warnings.warn(
                "the Pyro model makes no observation, so there is nothing to infer its latents "
                "from. A site with obs=None is a latent: pass data of any value to observe it",
                stacklevel=1,
            )
