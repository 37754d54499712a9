"""Lets a handler decide the values of a pyprob model, by posing as pyprob's inference network."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import pyprob
import torch

from tracestore.interop.pyprob.distributions import to_torch
from tracestore.interop.pyprob.pruned import is_factor
from tracestore.simulate.recording.recorder import Recorder
from tracestore.simulate.values.handlers import Statement

#: About how much memory one of pyprob's variables takes beside its value.
_VARIABLE_BYTES = 2000


def settings(recorder: Recorder) -> dict[str, Any]:
    """Returns the arguments of `Model._trace_generator` that make it ask the recorder's handler."""
    return {
        "trace_mode": pyprob.TraceMode.POSTERIOR if recorder.handler.observed else _BothModes(),
        "inference_engine": pyprob.InferenceEngine.IMPORTANCE_SAMPLING_WITH_INFERENCE_NETWORK,
        "inference_network": _Network(recorder),
    }


def weigh_observations(trace: Any, recorder: Recorder) -> None:
    """Passes a finished trace's observations to the handler, since pyprob has no hook for them."""
    handler = recorder.handler
    for variable in trace.variables:
        if is_factor(variable):
            continue
        if variable.observed or (variable.value is None and not variable.tagged):
            at = Statement((variable.address,), variable.name)
            given = variable.name in handler.observed or variable.value is None
            own = None if given else variable.value
            matters = at.name is not None or own is not None or at.address in handler.observed
            if matters and (answer := handler.observe(at, to_torch(variable.distribution), own)):
                variable.value, variable.observed = recorder.accept(answer), True


class GivenObservations(dict[str, torch.Tensor]):
    """Holds the given observations by name, and enforces the limits on a run's size.

    pyprob looks in this dict at each `sample` and `observe`, which is the only chance to stop a run
    that has grown too long.
    """

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder.handler.observed)
        self._recorder, self._trace, self._counted = recorder, None, 0

    def __contains__(self, name: object) -> bool:
        self.count(pyprob.state._current_trace)
        return super().__contains__(name)

    def count(self, trace: Any) -> None:
        """Counts the variables that a trace has gained."""
        recorder = self._recorder
        if trace is not self._trace:  # A conditioned model has rejected the previous trace.
            self._trace, self._counted = trace, 0
            recorder.restart_counts()
        for variable in trace.variables[self._counted :]:
            self._counted += 1
            value, address = variable.value, variable.address
            size = len(value) if isinstance(value, str | list) else getattr(value, "nbytes", 0)
            is_choice = not (variable.observed or variable.tagged)
            if is_choice:
                recorder.count_choice()
            if is_choice and recorder.prune and not variable.control and variable.name is None:
                recorder.size.add_pruned(address)
            else:
                recorder.size.add(address, size)
            recorder.size.hold(address, _VARIABLE_BYTES + size, "make fewer choices in each run")


class _BothModes:
    """Equals two of pyprob's trace modes: one asks a network, and the other draws observations."""

    def __eq__(self, mode: object) -> bool:
        return mode in (pyprob.TraceMode.POSTERIOR, pyprob.TraceMode.PRIOR_FOR_INFERENCE_NETWORK)


@dataclass
class _Network:
    """Implements the methods that pyprob calls on an inference network, by asking the handler."""

    recorder: Recorder
    #: The number of the run's variables that the handler has been told about.
    passed: int = 0

    def eval(self) -> None:
        """Does nothing, since there is no training mode to leave."""

    def _infer_init(self, observed: Any) -> None:
        """Starts a run, discarding the weight of any run that a conditioned model has rejected."""
        self.recorder.log_weight, self.passed = 0.0, 0
        self.recorder.handler.begin(1)

    def _infer_step(self, variable: Any, **unused: Any) -> _Chosen:
        """Returns the proposal for a choice, which gives the value that the handler chose."""
        for earlier in pyprob.state._current_trace.variables[self.passed :]:
            self.passed += 1
            if earlier.observable and not earlier.tagged:
                self.recorder.handler.pass_observation(Statement((earlier.address,), earlier.name))
        prior = variable.distribution
        at = Statement((variable.address,), variable.name)
        answer = self.recorder.handler.choose(at, to_torch(prior))
        return _Chosen(prior.sample() if answer is None else self.recorder.accept(answer), prior)


@dataclass
class _Chosen:
    """Acts as a proposal for one value. It scores like the prior, so pyprob adds no weight."""

    value: torch.Tensor
    prior: Any

    def sample(self) -> torch.Tensor:
        return self.value[None]  # pyprob takes the first of a batch.

    def log_prob(self, value: torch.Tensor, sum: bool) -> torch.Tensor:
        return self.prior.log_prob(value, sum=sum)
