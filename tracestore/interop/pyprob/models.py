"""Runs and records a `pyprob.Model`. This module is a plug-in of `simulate.runner`."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import pyprob

from tracestore.interop.pyprob import handling, remote
from tracestore.interop.pyprob.traces import convert
from tracestore.simulate.recording.recorder import Recorder
from tracestore.simulate.runner import Runner
from tracestore.simulate.values.handlers import Handler, InflatedPrior


def runner(model: Any) -> Runner | None:
    """Returns the function that records one run of a pyprob model, or None for any other model."""
    if isinstance(model, type) and issubclass(model, pyprob.Model):
        raise TypeError(f"the model must be an instance, such as {model.__name__}(), not the class")
    model = _owner(model)
    return partial(_run, model) if isinstance(model, pyprob.Model) else None


def check_parallel(model: Any) -> None:
    """Raises ValueError if a pyprob model can't run in other processes."""
    model = base_model(model)
    if isinstance(model, pyprob.RemoteModel):
        raise ValueError(
            f"a RemoteModel has one connection, to {model._server_address}, which can't serve "
            "workers or be ended by a timeout; use tracestore.interop.ppx.Simulator(command), "
            "which starts a simulator for each worker"
        )
    if isinstance(model, pyprob.Model) and getattr(model, "_address_dictionary", None) is not None:
        raise ValueError(
            "workers that share a pyprob address dictionary can give two addresses one id; "
            "use no workers, or leave out address_dict_file_name: tracestore needs no dictionary"
        )


def wrapped(model: Any) -> list[Any]:
    """Returns the classes and criteria inside pyprob's wrappers, which identify the model."""
    model, inner = _owner(model), []
    while isinstance(model, pyprob.ConditionalModel | pyprob.ParallelModel):
        inner += [model._criterion] if isinstance(model, pyprob.ConditionalModel) else []
        model = model._base_model
        inner.append(type(model))
    return inner


def check_empty(model: Any) -> None:
    """Explains an empty trace by raising, if the model uses pyprob without being a `pyprob.Model`.

    Outside such a model, pyprob's statements draw values but record nothing.
    """
    if isinstance(_owner(model), pyprob.Model):
        return
    while isinstance(model, partial):
        model = model.func
    used = [getattr(model, "__self__", None)]
    if inspect.isfunction(model) or inspect.ismethod(model):
        names = inspect.getclosurevars(model)
        used += [*names.globals.values(), *names.nonlocals.values()]
    statements = (pyprob, pyprob.sample, pyprob.observe)
    if any(
        isinstance(each, pyprob.Model) or any(each is own for own in statements) for each in used
    ):
        raise TypeError(
            "nothing was recorded: pyprob's statements count only where the model is the "
            "pyprob.Model itself, with the arguments of forward in args and kwargs"
        )


def base_model(model: Any) -> Any:
    """Returns the model that is inside pyprob's wrappers."""
    model = _owner(model)
    while isinstance(model, pyprob.ConditionalModel | pyprob.ParallelModel):
        model = model._base_model
    return model


def _owner(model: Any) -> Any:
    """Returns the model for `model.forward`, which called directly would record nothing."""
    owner = getattr(model, "__self__", None)
    return owner if isinstance(owner, pyprob.Model) and model.__name__ == "forward" else model


def _run(model: Any, recorder: Recorder, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    """Runs a pyprob model once, adds its trace to the recorder, and returns its result."""
    handler, observed = recorder.handler, handling.GivenObservations(recorder)
    settings = {
        "trace_mode": pyprob.TraceMode.PRIOR_FOR_INFERENCE_NETWORK,
        "prior_inflation": pyprob.PriorInflation.DISABLED,
        "inference_engine": pyprob.InferenceEngine.IMPORTANCE_SAMPLING,
        "inference_network": None,
        "observe": observed,
        "metropolis_hastings_trace": None,
        "likelihood_importance": 1.0,
    }
    # pyprob's own inflation gives the traces that its users expect.
    if type(handler) is InflatedPrior:
        settings["prior_inflation"] = pyprob.PriorInflation.ENABLED
    elif type(handler) is not Handler:
        settings.update(handling.settings(recorder))
    if taken := sorted(settings.keys() & kwargs.keys()):
        raise TypeError(f"pyprob keeps the keyword {taken[0]!r} for itself; pass it in args")
    base = base_model(model)
    try:
        with remote.connected(base) if isinstance(base, pyprob.RemoteModel) else nullcontext():
            # The model's positional arguments follow all of pyprob's own.
            trace = next(model._trace_generator(*settings.values(), *args, **kwargs))
    finally:
        pyprob.state._current_trace = None  # After an error, pyprob would go on recording.
    observed.count(trace)
    if settings["inference_network"] is not None:
        handling.weigh_observations(trace, recorder)
    variables, weight = convert(trace, recorder.prune)
    recorder.variables += variables
    recorder.log_weight += weight
    return trace.result
