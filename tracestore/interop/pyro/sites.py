"""Converts Pyro's sample sites to variables, and stored traces back to Pyro's traces.

What a variable has no field for goes into its notes: "scale", "mask", "log_prob", and under "pyro"
the settings `role`, `plates`, `infer`, `event_dim`, `size` and `subsample_size`. Defaults are left
out, so a plain site is stored just as `tracestore.sample` would store it.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import pyro.distributions as pd
import torch
from pyro import poutine
from pyro.poutine.indep_messenger import CondIndepStackFrame
from pyro.poutine.subsample_messenger import _Subsample

from tracestore.errors import UnknownFamilyError
from tracestore.interop.pyro.families import to_pyro
from tracestore.trace.distributions.equivalents import to_stored
from tracestore.trace.site import CONTROLLED, OBSERVED, TAG, UNCONTROLLED
from tracestore.trace.trace import Trace
from tracestore.trace.variable import Variable

PLATE, FACTOR, DETERMINISTIC = "plate", "factor", "deterministic"
_KINDS = {PLATE: UNCONTROLLED, FACTOR: TAG, DETERMINISTIC: TAG}


def role_of(message: Any) -> str:
    """Returns the role of a sample site: PLATE, FACTOR, DETERMINISTIC, OBSERVED or CONTROLLED."""
    infer = message["infer"]
    if isinstance(message["fn"], _Subsample):
        return PLATE
    if isinstance(unmask(message)[0], pd.Unit):
        return FACTOR
    if infer.get("_deterministic"):
        return DETERMINISTIC
    return OBSERVED if message["is_observed"] or infer.get("was_observed") else CONTROLLED


def unmask(message: Any) -> tuple[Any, Any]:
    """Returns a site's distribution without any `.mask(...)`, and all its masks combined."""
    distribution, mask = message["fn"], message["mask"]
    while type(distribution) is pd.MaskedDistribution:
        mask = distribution._mask if mask is None else distribution._mask & mask
        distribution = distribution.base_dist
    return distribution, mask


def to_variable(message: Any, address: str, prune: bool) -> Variable:
    """Returns the variable for a finished sample site. `prune` keeps only what training needs."""
    role, value, (fn, mask) = role_of(message), message["value"], unmask(message)
    notes: dict[str, Any] = {} if mask is None else {"mask": mask}
    if isinstance(message["scale"], torch.Tensor) or message["scale"] != 1:
        notes["scale"] = message["scale"]
    settings = {
        "role": role if role in _KINDS else None,
        "event_dim": getattr(fn, "event_dim", 0),
        "plates": [[f.name, *map(_whole, f[1:])] for f in message["cond_indep_stack"]],
        "infer": {
            key: setting
            for key, setting in message["infer"].items()
            if key not in ("obs", "was_observed") and isinstance(setting, str | int | float)
        },
    }
    distribution = None
    if role == PLATE:
        settings.update(size=_whole(fn.size), subsample_size=_whole(fn.subsample_size))
        value = torch.as_tensor(value)
        if len(value) == fn.size and torch.equal(value.cpu(), torch.arange(len(value))):
            value = value[:0]  # An empty value means the whole plate, and saves 8 bytes an index.
    elif role == FACTOR:
        value = fn.log_factor
    elif role != DETERMINISTIC and hasattr(fn, "log_prob"):
        if role == CONTROLLED or not prune:
            distribution = to_stored(fn)
        if not prune:
            with suppress(NotImplementedError):  # A simulator's own family may only sample.
                notes["log_prob"] = fn.log_prob(value)
    if settings := {key: setting for key, setting in settings.items() if setting}:
        notes["pyro"] = settings
    kind = _KINDS.get(role, role)
    return Variable(address, value, distribution, kind=kind, name=message["name"], notes=notes)


def to_pyro_trace(trace: Trace) -> poutine.Trace:
    """Converts a stored trace of a Pyro model to a `pyro.poutine.Trace`.

    The result is what `poutine.trace(poutine.uncondition(model))` would have recorded, without the
    params and the model's arguments. `poutine.replay` accepts it. If the trace wasn't pruned, its
    `log_prob_sum()` is that of the run.

    Args:
        trace: A `tracestore.Trace`, such as `dataset[0]` or an item of `batch.traces`.

    Returns:
        A Pyro trace whose sites have their own names and shapes. If a name is repeated, the later
            sites are named by their addresses, such as "z#2".
    """
    if not isinstance(trace, Trace):
        raise TypeError(
            f"expected a tracestore.Trace, not a {type(trace).__name__}; "
            "take one from dataset[index] or batch.traces"
        )
    converted = poutine.Trace()
    for variable in trace.variables:
        name = variable.name
        if name is None or name in converted:
            name = variable.address
        if (site := _to_site(variable, name)) is not None:
            converted.add_node(name, **site)
    converted.add_node("_RETURN", name="_RETURN", type="return", value=trace.result)
    return converted


def _to_site(variable: Variable, name: str) -> dict[str, Any] | None:
    """Returns the node of a Pyro trace for a variable, or None for a plain tag or the result."""
    notes, value = variable.notes, variable.value
    settings = notes.get("pyro", {})
    role, event_dim = settings.get("role", variable.kind), settings.get("event_dim", 0)
    infer = settings.get("infer", {})
    fn: Any
    if role == PLATE:
        fn = _Subsample(settings["size"], settings.get("subsample_size"))
        value = value if len(value) else torch.arange(fn.size)
    elif role == FACTOR:
        fn = pd.Unit(value)
        value = fn.sample()
    elif role == DETERMINISTIC:
        fn = pd.Delta(value, event_dim=event_dim).mask(False)
    elif role in (CONTROLLED, UNCONTROLLED, OBSERVED):
        fn = None
        with suppress(UnknownFamilyError):
            fn = to_pyro(variable.distribution)
        if fn is None:
            fn = _Unstored(variable, event_dim)
    else:
        return None
    if role in (OBSERVED, FACTOR, DETERMINISTIC):
        infer["was_observed"] = True
    return {
        "type": "sample",
        "name": name,
        "fn": fn,
        "is_observed": False,  # Otherwise replay would refuse to give the site its value.
        "args": (),
        "kwargs": {},
        "value": value,
        "infer": infer,
        "scale": notes.get("scale", 1.0),
        "mask": notes.get("mask"),
        "cond_indep_stack": tuple(CondIndepStackFrame(*f) for f in settings.get("plates", ())),
        "done": True,
        "stop": False,
        "continuation": None,
    }


class _Unstored(pd.TorchDistribution):
    """Stands in for a distribution that was pruned or has no codec.

    It has the right shapes, and in an unpruned trace it can score the stored value.
    """

    arg_constraints: dict[str, Any] = {}  # noqa: RUF012

    def __init__(self, variable: Variable, event_dim: int) -> None:
        self._variable = variable
        shape = variable.value.shape
        cut = len(shape) - event_dim
        super().__init__(shape[:cut], shape[cut:], validate_args=False)

    def log_prob(self, value: torch.Tensor) -> torch.Tensor:
        recorded = self._variable.log_prob
        if recorded is None or not torch.equal(value, self._variable.value):
            raise self._missing()
        return recorded

    def sample(self, sample_shape: Any = ()) -> torch.Tensor:
        raise self._missing()

    def _missing(self) -> UnknownFamilyError:
        address, family = self._variable.address, self._variable.family
        if family is None:
            return UnknownFamilyError(
                f"no distribution was stored for {address!r}; "
                "prune=False keeps those of observations"
            )
        return UnknownFamilyError(
            f"{family} at {address!r} has no codec, so only the stored value can be scored, and "
            "only with prune=False; see tracestore.register_codec"
        )


def _whole(number: Any) -> int | None:
    """Converts a plate's size to an int, since it may be a tensor that the model drew."""
    return None if number is None else int(number)
