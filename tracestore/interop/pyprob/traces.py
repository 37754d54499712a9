"""Converts pyprob's traces, real or loaded as placeholders, to variables and a log weight."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any

from tracestore.errors import UnstorableError
from tracestore.interop.pyprob import distributions
from tracestore.interop.pyprob.pickles import Array, plain
from tracestore.interop.pyprob.pruned import is_factor, weight_of
from tracestore.trace.forms import Fields
from tracestore.trace.site import CONTROLLED, OBSERVED, RESULT, TAG, UNCONTROLLED, make_site
from tracestore.trace.trace import RESULT_ADDRESS
from tracestore.trace.variable import Variable, from_bytes

#: One of pyprob's variables with its address, name and kind.
_Statement = tuple[Any, str, str | None, str]


class UnstorableTagError(UnstorableError):
    """Raised for a tag that can't be stored. `args[1]` is its key for `drop_tags`."""

    def __str__(self) -> str:
        return str(self.args[0])


def convert(
    trace: Any, prune: bool, drop_tags: Collection[str] = (), inflated: Collection[str] = ()
) -> tuple[list[Variable], float]:
    """Returns the variables of a pyprob trace, without its result, and its log weight.

    pyprob's own weight of a trace includes the likelihood, so this sums only the weights of the
    choices and the factors.

    Args:
        prune: Whether to keep only what training needs.
        drop_tags: The names of the tags to leave out if they can't be stored.
        inflated: The names of the uncontrolled choices, if pyprob has pruned the trace.
    """
    variables, weight = [], 0.0
    is_whole = hasattr(trace, "variables")
    statements = _statements(trace) if is_whole else _pruned_statements(trace, inflated)
    for source, address, name, kind in statements:
        if not isinstance(name, str | None):
            raise UnstorableError(f"a variable is named {name!r}, and a name must be text")
        factor = is_factor(source)
        if factor or kind in (CONTROLLED, UNCONTROLLED):
            weight += weight_of(source)
        # A network may take a named choice as an observation, so pruning keeps its value.
        if prune and kind == UNCONTROLLED and name is None:
            continue
        if factor and source.value is None:
            notes = {"log_prob": plain(source.log_prob) if is_whole else weight_of(source)}
            variables += _tag_or_result(None, address, name, TAG, notes, ())
        elif kind == TAG:
            variables += _tag_or_result(source.value, address, name, TAG, None, drop_tags)
        elif source.value is not None:
            variables.append(_numeric_variable(source, address, name, kind, prune))
        elif not prune:  # This is an observation that was given no value.
            notes = {"log_prob": plain(source.log_prob)}
            variables += _tag_or_result(None, address, name, TAG, notes, ())
    return variables, weight


def convert_result(trace: Any, drop_tags: Collection[str]) -> list[Variable]:
    """Returns a list with the variable for the model's return value, or an empty list."""
    result = getattr(trace, "result", None)
    if result is None:
        return []
    return _tag_or_result(result, RESULT_ADDRESS, None, RESULT, None, drop_tags)


def _statements(trace: Any) -> Iterator[_Statement]:
    """Yields each variable of an unpruned trace with its address, name and kind."""
    # Old releases could replace a choice. Those replaced are flagged as controlled, but not listed.
    replacing = sum(source.control for source in trace.variables) > len(trace.variables_controlled)
    listed = set(map(id, trace.variables_controlled)) if replacing else set()
    in_order = iter(trace.variables_controlled)
    for position, source in enumerate(trace.variables):
        if not source.control:
            kind = TAG if source.tagged else OBSERVED if source.observed else UNCONTROLLED
            yield source, source.address, source.name, kind
        elif replacing and id(source) not in listed:
            yield source, f"{source.address}#{position}", None, UNCONTROLLED
        else:
            source = next(in_order)
            yield source, source.address, source.name, CONTROLLED


def _pruned_statements(trace: Any, inflated: Collection[str]) -> Iterator[_Statement]:
    """Yields each variable of a pruned trace with its address, name and kind.

    pyprob's pruning keeps the addresses of controlled choices, and only the names of the rest.
    """
    names, others = {}, []
    for name, source in trace.named_variables.items():
        if hasattr(source, "address"):
            names[source.address] = name
        else:
            # An observation has a weight, and so has an inflated choice.
            weighed = getattr(source, "log_importance_weight", 0.0) is not None
            kind = OBSERVED if weighed and type(source.value) is Array else TAG
            kind = UNCONTROLLED if kind == OBSERVED and name in inflated else kind
            others.append((source, name, name, kind))
    for source in trace.variables_controlled:
        yield source, source.address, names.get(source.address), CONTROLLED
    yield from others


def _numeric_variable(
    source: Any, address: str, name: str | None, kind: str, prune: bool
) -> Variable:
    """Converts a choice or an observation, with its distribution unless that is pruned."""
    form, value = distributions.capture_numbers(source.value)
    family, parameters, score = None, b"", b""
    notes: Fields = ()
    if kind == CONTROLLED or not prune:
        distribution = getattr(source, "distribution", None)
        if distribution is not None and type(distribution).__name__ != "Factor":
            family, parameters = distributions.capture(distribution)
    if not prune and getattr(source, "log_prob", None) is not None:
        score_form, score = distributions.capture_numbers(source.log_prob)
        notes = (("log_prob", score_form),)
    site = make_site(address, name, kind, form, family, notes)
    return from_bytes(site, value, parameters, score)


def _tag_or_result(
    value: Any, address: str, name: str | None, kind: str, notes: Any, drop_tags: Collection[str]
) -> list[Variable]:
    """Returns a list with a tag or a result, or an empty list if it is unstorable and dropped."""
    try:
        if type(value) is Array:
            site = make_site(address, name, kind, value.form, None, ())
            return [from_bytes(site, value.data, b"", b"")]
        return [Variable(address, plain(value), kind=kind, name=name, notes=notes)]
    except UnstorableError as error:
        key = RESULT if kind == RESULT else name or address
        if key in drop_tags:
            return []
        reason = str(error).removeprefix(f"{kind} {address!r}: ")
        what = "the model's result" if kind == RESULT else f"the tag {key!r}"
        raise UnstorableTagError(f"{what}: {reason}", key) from None
