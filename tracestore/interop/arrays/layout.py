"""Decides which arrays have a row for each trace, which are shared, and what each becomes."""

from __future__ import annotations

import fnmatch
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from tracestore.errors import NotStackableError, UnstorableError
from tracestore.interop.arrays.contents import TEXT, ArrayHeader
from tracestore.interop.options import ImportOptions
from tracestore.messages import listed, quoted
from tracestore.trace import forms, limits
from tracestore.trace.site import CONTROLLED, OBSERVED, TAG

#: A shared array is kept as JSON in every record of its job, so it has to be small.
_MOST_SHARED = 100_000
_TEXT_BYTES = 256  # This is a guess at the memory that one string takes.
LEAVE_OUT = "leave it out by naming those to keep with select (--select)"


class ImportedVariable(NamedTuple):
    """Describes one variable that every imported trace gets.

    Attributes:
        sources: The name of the array that it is read from, or the names of a group's arrays.
        grouped: Whether it is a group, whose arrays are stacked.
    """

    name: str
    kind: str
    sources: tuple[str, ...]
    grouped: bool


class Layout(NamedTuple):
    """Describes how the arrays of one source become traces.

    Attributes:
        length: The number of traces.
        columns: The variables that have a row for each trace.
        shared: The arrays that belong to all traces, by their new names.
        possible_axes: The vectors among `columns` that are also as long as a dimension of another
            array's rows, and so may be a shared axis, such as times.
    """

    length: int
    columns: list[ImportedVariable]
    shared: dict[str, ImportedVariable]
    possible_axes: list[ImportedVariable]


def lay_out(headers: Mapping[str, ArrayHeader], options: ImportOptions, where: str) -> Layout:
    """Applies the user's options to a source's arrays. `where` names the source in errors."""
    fields = options.fields
    groups = {name: _members(name, own, headers, where) for name, own in options.groups.items()}
    grouped = {member for members in groups.values() for member in members}
    present: dict[str, tuple[str, ...]] = {name: (name,) for name in headers if name not in grouped}
    if clash := sorted(present.keys() & groups.keys()):
        raise ValueError(f"groups names {clash[0]!r}, but {where} has an array of that name")
    # If an option names an array that has several names, drop the others. Otherwise a latent would
    # also be imported as an observation.
    asked = {headers[name].target for name in headers if name in grouped or options.mentions(name)}
    for name in list(present):
        if headers[name].target and headers[name].target in asked and not options.mentions(name):
            del present[name]
    present |= groups
    # Sort by name, so that the structure doesn't depend on the order of saving.
    kept = sorted(filter(fields.keeps, present), key=fields.name)
    _check_names(options, kept, present, where)
    shapes = {name: _shape(name, present[name], name in groups, headers, where) for name in kept}
    columns = {}
    for name in kept:
        text = headers[present[name][0]].dtype == TEXT
        kind = TAG if text or options.is_tag(name) else OBSERVED
        if fields.is_latent(name):
            if kind == TAG or options.is_shared(name):
                raise ValueError(f"{name!r} can't be a latent, because it is text, a tag or shared")
            kind = CONTROLLED
        elif name not in groups and headers[name].is_tag:
            kind = TAG
        columns[name] = ImportedVariable(fields.name(name), kind, present[name], name in groups)
    if not fields.select and not fields.latents:
        _refuse_numbered_groups([name for name in kept if shapes[name]], where)
    length, shared, possible_axes = _find_shared(shapes, columns, options, where)
    own = [column for name, column in columns.items() if name not in shared]
    size = row_bytes(headers[source] for column in own for source in column.sources)
    limits.check(f"the size in bytes of a row of {where}", size, limits.TRACE_BYTES)
    limits.check(f"the number of rows in {where}", length, limits.SHELF_TRACES)
    if length and not size:
        raise UnstorableError(f"{where}: the rows of its arrays are all empty")
    return Layout(
        length, own, {columns[name].name: columns[name] for name in shared}, possible_axes
    )


def row_bytes(headers: Iterable[ArrayHeader]) -> int:
    """Returns the bytes that one row of all these arrays takes in memory."""
    return sum(
        math.prod(h.shape[1:])
        * (_TEXT_BYTES if h.dtype == TEXT else forms.CARRIERS[h.dtype].itemsize)
        for h in headers
    )


def numbered_alike(names: Iterable[str]) -> list[str]:
    """Returns the names that differ from another of the names only in their numbers."""
    alike = defaultdict(list)
    for name in names:
        alike[re.sub(r"[0-9]+", "0", name)].append(name)
    return [name for same in alike.values() if len(same) > 1 for name in same]


def _refuse_numbered_groups(arrays: list[str], where: str) -> None:
    """Raises if a file seems to have a group for each simulation, such as run0/ and run1/.

    The elements of its arrays would be mistaken for traces.
    """
    groups = {name.rpartition("/")[0] for name in arrays} - {""}
    if groups and len(numbered_alike(groups)) == len(groups):
        raise NotStackableError(
            f"{where} has the groups {quoted(groups)}. If each is a simulation or a batch, join "
            "them into arrays with a row for each simulation; if their arrays have such rows "
            "already, name the latents (--latent) or the arrays to keep (--select)"
        )


def _members(
    group: str, patterns: list[str], headers: Mapping[str, ArrayHeader], where: str
) -> tuple[str, ...]:
    """Returns the names of the arrays that a group's patterns match, in order."""
    members: list[str] = []
    for pattern in patterns:
        matches = [pattern] if pattern in headers else fnmatch.filter(headers, pattern)
        if not matches:
            raise ValueError(f"groups names {pattern!r}, but {where} has only {quoted(headers)}")
        members += sorted(matches, key=_numbers_by_value)
    if not members or len(set(members)) < len(members):
        raise ValueError(f"the group {group!r} must name each of its columns once, not {members}")
    return tuple(members)


def _numbers_by_value(name: str) -> list[Any]:
    """Returns a sort key under which theta_10 comes after theta_9."""
    return [int(part) if n % 2 else part for n, part in enumerate(re.split(r"(\d+)", name))]


def _check_names(
    options: ImportOptions, kept: list[str], present: Iterable[str], where: str
) -> None:
    """Raises if an option names an array that isn't imported, or if two get the same name."""
    fields, present = options.fields, list(present)
    fields.require_matches(kept, present, f"{where} has")
    for option, given in (("tags", options.tags), ("shared", options.shared)):
        for name in sorted(given - {*kept, *map(fields.name, kept)}):
            but = (
                "select leaves it out" if name in present else f"{where} has only {quoted(present)}"
            )
            raise ValueError(f"{option} names {name!r}, but {but}")
    for first, second in itertools.pairwise(kept):
        if fields.name(first) == fields.name(second):
            raise ValueError(f"rename gives {first!r} and {second!r} the same name")


def _shape(
    name: str,
    sources: tuple[str, ...],
    grouped: bool,
    headers: Mapping[str, ArrayHeader],
    where: str,
) -> tuple[int, ...]:
    """Returns the shape of an array or a stacked group. Raises if it can't be imported."""
    first = headers[sources[0]]
    for source in sources:
        header = headers[source]
        if header.problem:
            hint = f"; or {LEAVE_OUT}" if len(headers) > 1 else ""
            raise UnstorableError(f"{where}: the array {source!r}: {header.problem}{hint}")
        limits.check(f"a row of {source!r}", forms.extent(header.shape[1:]), limits.TRACE_BYTES)
        if grouped and (header.dtype == TEXT or not header.shape or header.shape != first.shape):
            raise NotStackableError(
                f"{where}: the group {name!r} takes columns of numbers that have one shape, "
                f"but {source!r} is {header.dtype}{list(header.shape)}"
            )
    return (first.shape[0], len(sources), *first.shape[1:]) if grouped else first.shape


def _find_shared(
    shapes: Mapping[str, tuple[int, ...]],
    columns: Mapping[str, ImportedVariable],
    options: ImportOptions,
    where: str,
) -> tuple[int, list[str], list[ImportedVariable]]:
    """Returns the number of traces, the names of the shared arrays, and the possible axes.

    The number of traces is the length of a latent, or else of the largest array. An array of
    another length is shared. If it could as well have lost some rows, the user has to decide.
    """
    rows = {name: shape for name, shape in shapes.items() if shape and not options.is_shared(name)}
    latents = [name for name in shapes if columns[name].kind == CONTROLLED]
    if single := [name for name in latents if name not in rows]:
        raise UnstorableError(f"{where}: the latent {single[0]!r} is one value, not one per trace")
    if not rows:
        raise UnstorableError(f"{where} has no array with a row for each trace: {quoted(shapes)}")
    length = rows[max(latents or rows, key=lambda name: math.prod(rows[name]))][0]
    own = [name for name in rows if rows[name][0] == length]
    axes = {size for name in own for size in rows[name][1:]}
    shared = [name for name in shapes if name not in own]
    for name in shared:
        shape = shapes[name]
        large = math.prod(shape) > _MOST_SHARED
        if name in rows:
            axis = math.prod(shape) == 1 or (shape[0] in axes and math.prod(shape) == shape[0])
            share = "" if large else f", or pass --shared {name!r} if all traces share it"
            close = length / 2 <= shape[0] <= length * 2
            if length > 1 and shape[1:] and shape[-1] == length and length not in axes:
                raise NotStackableError(
                    f"{where}: {name!r} has the shape {list(shape)}, and there are {length:,} "
                    f"traces; transpose it so that each has a row{share}"
                )
            if name in latents or large or (not axis and (close or len(own) == 1)):
                shown = listed([f"{n!r} has {s[0]:,}" for n, s in rows.items()], 12)
                raise NotStackableError(
                    f"{where}: the arrays must have one row for each trace, but {shown}; "
                    f"choose those that belong together with select (--select){share}"
                )
        elif large:
            raise UnstorableError(
                f"{where}: {name!r} has over {_MOST_SHARED:,} values, too many to keep with the "
                f"dataset; {LEAVE_OUT}"
            )
    possible_axes = [
        columns[name]
        for name in own
        if 1 < length == math.prod(rows[name]) and length in axes and columns[name].kind == OBSERVED
    ]
    return length, shared, possible_axes
