"""A trace: one run of a simulator."""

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

#: The address of the model's return value. An escaped name never holds a single "#" at the end.
RESULT_ADDRESS = "result#"


@dataclass(frozen=True, init=False, repr=False)
class Trace:
    """The variables of one run, in execution order.

    Attributes:
        log_importance_weight: Log prior minus log proposal, plus the model's factors. It is zero
            for plain draws from the prior.
        id: Unique, and the same after sorting, merging and export. None for a trace that was
            built or recorded by hand and isn't stored yet.
        source: For a trace from a stream, the position of its source in the stream's list.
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
        return tuple(variable for variable in self.variables if variable.kind == CONTROLLED)

    @property
    def length_controlled(self) -> int:
        """The number of controlled choices."""
        return len(self.variables_controlled)

    @property
    def structure_hash(self) -> str:
        """32 hex digits, equal on every machine, pruned or not."""
        return structure_digest(map(site_of, self.variables)).hex()

    @property
    def result(self) -> Any:
        """What the model returned, or None if that was pruned."""
        return next((v.value for v in self.variables if v.kind == RESULT), None)

    def variable(self, key: str) -> Variable:
        """Returns the variable whose address is `key`, or else the only one with that name."""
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
        """A copy in which the given addresses or names have other values."""
        changed = {self.variable(key).address: value for key, value in values.items()}
        variables = [
            with_value(v, changed[v.address]) if v.address in changed else v for v in self.variables
        ]
        return replace(self, variables=tuple(variables))

    def __getitem__(self, key: str) -> Any:
        if not isinstance(key, str):
            raise TypeError(f"a trace is indexed by address or name, not by {key!r}")
        return self.variable(key).value

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and (key in self._by_address or key in self._by_name)

    def __repr__(self) -> str:
        return (
            f"<Trace of {len(self.variables)} variables, {self.length_controlled} controlled, "
            f"structure {self.structure_hash[:8]}>"
        )

    def __str__(self) -> str:
        """A table of the variables. Long addresses and long traces are shortened."""
        return "\n".join(trace_lines(self))


def trace_lines(trace: Trace, full: bool = False) -> list[str]:
    """Returns a heading and the table of a trace's variables, shortened unless `full`."""
    count, weight = len(trace.variables), trace.log_importance_weight
    heading = f"Trace {trace.id}" if trace.id else "Trace"
    heading += f": {counted(count, 'variable')}, {trace.length_controlled:,} controlled"
    heading += f", log importance weight {weight:.4g}" if weight else ""
    return [heading, *variable_table(trace.variables, full)]


def lookup_error(key: str, addresses: list[str], ambiguous: bool) -> KeyError:
    shown = listed(list(map(repr, addresses)), 8) if addresses else "none"
    if ambiguous:
        return KeyError(f"the name {key!r} is used more than once; choose an address: {shown}")
    return KeyError(f"no address or name {key!r}; there are {shown}")
