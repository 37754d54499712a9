"""Identifies the files of an import, and pairs those that hold arrays of the same traces."""

from __future__ import annotations

import itertools
import math
import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

from tracestore.damage import reporting_damage
from tracestore.interop.arrays import formats
from tracestore.interop.arrays.contents import UNNAMED, ArrayHeader, Contents, Read, TableIndex
from tracestore.interop.arrays.formats import Format
from tracestore.interop.inputs import Input, digests_of
from tracestore.messages import listed, quoted
from tracestore.storage import checksummed_json

#: Two arrays are compared about this many values at a time.
_COMPARED_VALUES = 1 << 16


class Label(NamedTuple):
    """Splits a file's name, such as theta_0.npy, into an array's name and a batch number."""

    name: str
    batch: str | None = None


def labels(files: Sequence[Input]) -> list[Label]:
    """Returns each file's label, so that theta_0, x_0, theta_1 and x_1 are two batches.

    Files have batch numbers only if every name ends in a number, and every number comes with the
    same names.
    """
    stems = [formats.stem(file) for file in files]
    matches = [re.fullmatch(r"(.*?)[-_. ]?([0-9]+)", stem) for stem in stems]
    numbered = [Label(m[1] or file.parent.name, m[2]) for m, file in zip(matches, files) if m]
    names, batches = {each.name for each in numbered}, {each.batch for each in numbered}
    complete = len(numbered) == len(files) and len(set(numbered)) == len(names) * len(batches)
    return numbered if complete and len(batches) > 1 else list(map(Label, stems))


@dataclass(kw_only=True)
class File(Contents):
    """Keeps a file's contents after it is closed, so that a worker can open it again.

    It has no `readers`, which `open` provides, and an unnamed array has the name of the file.

    Attributes:
        label: The file's name without its suffix, and its batch number.
        arguments: The arguments of the format's `open`, after the file.
        stamp: A hash of a local file's size and time, which reveals a change during the import.
        omitted: The names of the arrays that are left out.
        index: The summary of a table's row labels, if it has any.
    """

    input: Input
    format: Format
    label: Label
    arguments: tuple[Any, ...]
    digest: str
    stamp: str
    omitted: set[str]
    index: TableIndex | None

    @classmethod
    def inspect(
        cls, file: Input, format: Format, label: Label, arguments: tuple[Any, ...], implied: bool
    ) -> File:
        """Opens a file and describes it. `implied` says whether to take its implied arrays."""
        stamp = _stamp(file)
        with (
            reporting_damage(file, *formats.LIBRARY_ERRORS),
            format.open(file, *arguments) as found,
        ):
            digest = found.digest or digests_of([("", file)]).together
            index = found.read_index() if found.read_index else None
        omitted = set() if implied else found.implied
        headers = {n or label.name: h for n, h in found.headers.items() if n not in omitted}
        if UNNAMED in found.headers:  # The same values under another name are another source.
            digest = checksummed_json.digest([digest, label.name])
        if found.partitions and implied:
            digest = checksummed_json.digest([digest, found.partitions])
            found.remarks.append(f"read from the names of folders: {quoted(found.partitions)}")
        if omitted:
            found.remarks.append(f"{quoted(omitted)} left out, as in the dataset's first import")
        closed = replace(found, headers=headers, digest=digest, readers={}, read_index=None)
        return cls(
            **vars(closed),
            input=file,
            format=format,
            label=label,
            arguments=arguments + found.hints,
            stamp=stamp,
            omitted=omitted,
            index=index,
        )

    @contextmanager
    def open(self) -> Iterator[dict[str, Read]]:
        """Yields each array's reading function. Raises if the file changed after `inspect`."""
        with ExitStack() as stack:
            with reporting_damage(self.input, *formats.LIBRARY_ERRORS):
                found = stack.enter_context(self.format.open(self.input, *self.arguments))
                kept = [h for name, h in found.headers.items() if name not in self.omitted]
                same = kept == list(self.headers.values())
                if not same or found.digest not in (None, self.digest):
                    raise ValueError("it changed during the import")
            readers = (each for each in found.readers.items() if each[0] not in self.omitted)
            yield {name or self.label.name: partial(self._read, read) for name, read in readers}
            with reporting_damage(self.input, *formats.LIBRARY_ERRORS):
                if _stamp(self.input) != self.stamp:
                    raise ValueError("it changed during the import")

    def _read(self, read: Read, rows: Any) -> Any:
        with reporting_damage(self.input, *formats.LIBRARY_ERRORS):
            return read(rows)


@dataclass(frozen=True)
class ArraySource:
    """Presents one file, or several with different arrays of the same traces, as one source."""

    files: tuple[File, ...]

    def __str__(self) -> str:
        return listed([str(file.input) for file in self.files], 3)

    @property
    def remarks(self) -> list[str]:
        return [remark for file in self.files for remark in file.remarks]

    def misalignments(self, arrays: Collection[str]) -> Iterator[str]:
        """Yields the reasons why row i of these arrays may not belong to one trace."""
        files = [f for f in self.files if (f.headers.keys() - f.partitions.keys()) & {*arrays}]
        indexed = [file for file in files if file.index]
        for first, second in itertools.pairwise(indexed):
            if first.index != second.index:
                yield (
                    f"the index of {first.input} and that of {second.input} differ; join the "
                    "tables by their index, or drop it if their rows are in one order"
                )
        for file in indexed:
            if file.index and file.index.shuffled and len(indexed) < len(files):
                yield (
                    f"{file.input} is shuffled, as its index shows, and another file has no index; "
                    "sort the table by its index, or drop that if their rows are in one order"
                )
        for first, second in itertools.pairwise(file for file in files if file.lengths):
            if first.gaps != second.gaps:
                yield (
                    f"{first.input} and {second.input} don't have the same rows of empty cells, "
                    "which are left out; write NA in those cells"
                )

    @property
    def digest(self) -> str:
        digests = sorted(file.digest for file in self.files)
        return digests[0] if len(digests) == 1 else checksummed_json.digest(digests)

    @cached_property
    def headers(self) -> dict[str, ArrayHeader]:
        return {name: self.files[n].headers[name] for name, n in self._owners.items()}

    @cached_property
    def _owners(self) -> dict[str, int]:
        """Returns the position in `files` of the file that each array is read from.

        Several files may have the same index or partition column. It is then read from a file that
        has it as a real column, or else from the longest.
        """
        owners: dict[str, list[tuple[bool, tuple[int, ...], int]]] = {}
        for number, file in enumerate(self.files):
            for name, header in file.headers.items():
                claim = name not in file.partitions, header.shape[:1], number
                owners.setdefault(name, []).append(claim)
        return {name: max(claims)[-1] for name, claims in owners.items()}

    @property
    def attributes(self) -> dict[str, Any]:
        """Returns the files' attributes. With several files, each name starts with its file's."""
        if len(self.files) == 1:
            return self.files[0].attributes
        return {
            f"{file.label.name}.{name}": value
            for file in self.files
            for name, value in file.attributes.items()
        }

    @property
    def seekable(self) -> bool:
        """Returns whether the source can be imported in parts.

        A remote file can't, since each part would download all of it.
        """
        return all(
            file.format.seekable and (file.format == formats.ZARR or not file.input.is_remote)
            for file in self.files
        )

    @contextmanager
    def open(self) -> Iterator[Mapping[str, Read]]:
        """Yields the reading function of each array, by name."""
        with ExitStack() as stack:
            opened = [stack.enter_context(file.open()) for file in self.files]
            yield {name: opened[n][name] for name, n in self._owners.items() if name in opened[n]}


def join(files: Sequence[File], repeats: bool) -> list[ArraySource]:
    """Groups files into sources, pairing those that have no array name in common.

    It tries to pair all the files of each batch number, then those of each folder. If neither
    works, each file is a source of its own.

    Args:
        repeats: Whether paired files may also have equal arrays in common, such as a seed or ids.
    """
    _require_named_columns(files)

    def can_be_paired(some: Sequence[File]) -> bool:
        """Returns whether some files can be read as different arrays of the same traces."""
        own = [file.headers.keys() - file.keys - file.partitions.keys() for file in some]
        counts = Counter(itertools.chain(*own, {name for file in some for name in file.keys}))
        common = {name for name, count in counts.items() if count > 1}
        partitions = {pair for file in some for pair in file.partitions.items()}
        if len(dict(partitions)) < len(partitions):
            return False
        return not common or (
            repeats
            and all(_has_own_rows(file, names - common) for file, names in zip(some, own))
            and all(_are_equal(some, name) for name in sorted(common))
        )

    keys: list[Callable[[File], Any]] = [
        lambda file: file.label.batch,
        lambda file: (file.label.batch, file.input.parent),
    ]
    for key in keys:
        groups: dict[Any, list[File]] = {}
        for file in files:
            groups.setdefault(key(file), []).append(file)
        if all(map(can_be_paired, groups.values())):
            return [ArraySource(_with_failed_runs(some)) for some in groups.values()]
    return [ArraySource((file,)) for file in files]


def _has_own_rows(file: File, names: set[str]) -> bool:
    """Returns whether one of these arrays of a file is more than a single value."""
    return any(file.headers[name].shape for name in names)


def _are_equal(files: Sequence[File], name: str) -> bool:
    """Returns whether an array has the same values in all the files that have it."""
    holders = [file for file in files if name in file.headers]
    header = holders[0].headers[name]
    if header.problem or len({file.headers[name][:3] for file in holders}) > 1:
        return False
    pieces: list[Any] = [()]
    if header.shape:
        count, step = header.shape[0], _COMPARED_VALUES // max(math.prod(header.shape[1:]), 1) + 1
        pieces = [slice(start, min(start + step, count)) for start in range(0, count, step)]
    with ExitStack() as stack:
        readers = [stack.enter_context(file.open())[name] for file in holders]
        return all(len({_as_text(read(rows)) for read in readers}) == 1 for rows in pieces)


def _as_text(values: Any) -> str:
    """Returns all the digits of some values as text, in which a NaN equals another NaN."""
    return repr(values.tolist() if hasattr(values, "tolist") else values)


def _with_failed_runs(files: Sequence[File]) -> tuple[File, ...]:
    """Keeps a table's empty rows, as NaN, if it needs them to be as long as a paired file."""

    def rows(file: File) -> set[int]:
        return {header.shape[0] for header in file.headers.values() if header.shape}

    def aligned(file: File) -> File:
        others = [other for other in files if file.lengths and rows(other) != rows(file)]
        known = {n for other in others for n in (*rows(other), *other.lengths[:1])}
        known |= {n for other in others for n in other.lengths if n == file.lengths[0]}
        if lengths := known.intersection(file.lengths) - rows(file):
            arguments = (*file.arguments, max(lengths))
            return File.inspect(file.input, file.format, file.label, arguments, True)
        return file

    return tuple(map(aligned, files))


def _require_named_columns(files: Sequence[File]) -> None:
    """Refuses tables of different names whose columns have only numbers as names.

    pandas and R number the columns of any matrix in the same way, whether it is theta or x.
    """
    numbered = {
        re.sub(r"[0-9]+", "", file.label.name): file.input
        for file in files
        if file.format in (formats.TABLE, formats.PARQUET)
        and all(re.fullmatch(r"[VX]?[0-9]+", name) for name in file.headers.keys() - file.implied)
        and file.label.name not in file.headers
    }
    if len(numbered) > 1:
        first, second, *_ = numbered.values()
        raise ValueError(
            f"{first} and {second} only number their columns. If they hold different values of "
            "the same traces, name the columns; if they hold different traces, import them one "
            "by one, and they append"
        )


def _stamp(file: Input) -> str:
    """Returns a hash of the sizes and times of a local file or zarr store, or "" for a URL."""
    if file.is_remote:
        return ""
    members = [file] if file.is_file() else [file / path for path in file.walk()]
    stats = (os.stat(member.location) for member in members)
    return checksummed_json.digest([[stat.st_size, stat.st_mtime_ns] for stat in stats])
