"""A stored trace as one of Pyro's."""

from __future__ import annotations

from pyro import poutine

from tracestore.interop.pyro.sites import to_site
from tracestore.trace.trace import Trace


def to_pyro_trace(trace: Trace) -> poutine.Trace:
    """What `poutine.trace(poutine.uncondition(model))` would have given, less params and inputs.

    `poutine.replay` accepts it, and if it wasn't pruned its `log_prob_sum` is that of the run.
    Sites go by their names, and repeats of a name by their addresses, such as "z#2".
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
        if (site := to_site(variable, name)) is not None:
            converted.add_node(name, **site)
    converted.add_node("_RETURN", name="_RETURN", type="return", value=trace.result)
    return converted
