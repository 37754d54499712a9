"""Defines `Trace`, the record of one run of a model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from tracestore.lazy import cached_property
from tracestore.messages import counted, listed
from tracestore.trace.site import CONTROLLED, RESULT
from tracestore.trace.structure import structure_digest
from tracestore.trace.table import variable_table
from tracestore.trace.variable import Variable, site_of, with_value

#: The address of the model's return value. No name can produce it, since a "#" in a name is
#: doubled.
RESULT_ADDRESS = "result#"


@dataclass(frozen=True, init=False, repr=False)
class Trace:
    """Holds the variables of one run of a model, in execution order. It is immutable.

    `trace[key]` returns a value, where a key is an address or a name that only one variable has.
    `key in trace` tests for an address or a name, and `print(trace)` shows a table.

    Traces come from `record`, a dataset or a batch. You can also build one for a `TraceWriter`:

    >>> import tracestore as ts
    >>> from torch.distributions import Normal
    >>> z = ts.Variable("z", 0.5, Normal(0.0, 1.0))
    >>> y = ts.Variable("y", [1.0, 2.0], kind="observed")
    >>> trace = ts.Trace([z, y])
    >>> trace["y"], trace.length_controlled
    (tensor([1., 2.]), 1)
    >>> trace.with_values({"z": 0.25})["z"]
    tensor(0.2500)

    Args:
        variables: The `Variable` objects in execution order, each with a different address.
        log_importance_weight: Log prior minus log proposal, plus the model's factors. It is zero
            for a plain draw from the prior.
        id: A unique string, which stays the same after sorting, merging and export. It is None for
            a trace that you built or recorded and haven't stored yet.
        source: For a trace from a `TraceStream`, the index of its source in the stream's list.

    Each argument is also an attribute, and `variables` is then a tuple.
    """

    variables: tuple[Variable, ...]
    log_importance_weight: float
    id: str | None
    source: int

    def __init__(
        self,
        variables: Iterable[Variable],
        log_importance_weight: float = 0.0,
        *,
        id: str | None = None,
        source: int = 0,
    ) -> None:
        variables = tuple(variables)
        try:
            distinct = len({site.address for site in map(site_of, variables)})
        except AttributeError:
            raise TypeError("a trace is made of tracestore.Variable objects") from None
        if distinct < len(variables):
            [(address, _)] = Counter(v.address for v in variables).most_common(1)
            raise ValueError(f"the address {address!r} occurs more than once in one trace")
        vars(self).update(
            variables=variables,
            log_importance_weight=float(log_importance_weight),
            id=id,
            source=source,
        )

    @cached_property
    def variables_controlled(self) -> tuple[Variable, ...]:
        """Returns the controlled choices, in execution order."""
        return tuple(variable for variable in self.variables if variable.kind == CONTROLLED)

    @property
    def length_controlled(self) -> int:
        """Returns the trace's length, which is its number of controlled choices."""
        return len(self.variables_controlled)

    @property
    def structure_hash(self) -> str:
        """Returns 32 hex digits that identify the trace's structure.

        The structure is the addresses, families, dtypes and shapes of the controlled choices, in
        order. The hash is the same on every machine, and pruning doesn't change it.
        """
        return structure_digest(map(site_of, self.variables)).hex()

    @property
    def result(self) -> Any:
        """Returns the model's return value, or None if the trace was pruned or has none."""
        return next((v.value for v in self.variables if v.kind == RESULT), None)

    def variable(self, key: str) -> Variable:
        """Returns the `Variable` whose address is `key`, or else the only one with that name.

        If a model uses the name "z" several times, "z" is the address of the first use.

        Args:
            key: An address, such as "z#2", or a name.

        Raises:
            KeyError: If `key` is no address, and no variable or several variables have that name.
        """
        if (variable := self._by_address.get(key)) is not None:
            return variable
        named = self._by_name.get(key, [])
        if len(named) == 1:
            return named[0]
        raise lookup_error(key, [v.address for v in named or self.variables], bool(named))

    @cached_property
    def _by_address(self) -> dict[str, Variable]:
        return {site_of(variable).address: variable for variable in self.variables}

    @cached_property
    def _by_name(self) -> dict[str | None, list[Variable]]:
        named: dict[str | None, list[Variable]] = {}
        for variable in self.variables:
            named.setdefault(variable.name, []).append(variable)
        return named

    def with_values(self, values: Mapping[str, Any]) -> Trace:
        """Returns a copy of the trace in which some variables have new values.

        The id, the weight, and each variable's distribution and notes stay as they are, so a
        recorded `log_prob` is still that of the old value.

        Args:
            values: The new values, by address or name. They may have other shapes and dtypes.
        """
        changed = {self.variable(key).address: value for key, value in values.items()}
        variables = [
            with_value(v, changed[v.address]) if v.address in changed else v for v in self.variables
        ]
        return replace(self, variables=tuple(variables))

    def __getitem__(self, key: str) -> Any:
        """Returns a copy of the value of the variable with this address or name."""
        if not isinstance(key, str):
            raise TypeError(f"a trace is indexed by address or name, not by {key!r}")
        return self.variable(key).value

    def __contains__(self, key: object) -> bool:
        """Returns whether any variable has this address or name."""
        return isinstance(key, str) and (key in self._by_address or key in self._by_name)

    def __repr__(self) -> str:
        return (
            f"<Trace of {len(self.variables)} variables, {self.length_controlled} controlled, "
            f"structure {self.structure_hash[:8]}>"
        )

    def __str__(self) -> str:
        """Returns a table of the variables. Long addresses and long traces are shortened."""
        return "\n".join(trace_lines(self))


def trace_lines(trace: Trace, full: bool = False) -> list[str]:
    """Returns a heading and the table of a trace's variables, shortened unless `full`."""
    count, weight = len(trace.variables), trace.log_importance_weight
    heading = f"Trace {trace.id}" if trace.id else "Trace"
    heading += f": {counted(count, 'variable')}, {trace.length_controlled:,} controlled"
    heading += f", log importance weight {weight:.4g}" if weight else ""
    return [heading, *variable_table(trace.variables, full)]


def lookup_error(key: str, addresses: list[str], ambiguous: bool) -> KeyError:
    """Returns the KeyError for a key that matches no variable, or several if `ambiguous`.

    The message offers `addresses` as the keys to choose from.
    """
    shown = listed(list(map(repr, addresses)), 8) if addresses else "none"
    if ambiguous:
        return KeyError(f"the name {key!r} is used more than once; choose an address: {shown}")
    return KeyError(f"no address or name {key!r}; there are {shown}")
