"""Compares the files of an import with the traces that its destination holds.

The id of an imported trace comes from its file's bytes, so a file that has grown or was corrected
has new ids. It is recognized by its first traces or by its location, and only then compared in
full.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from tracestore.errors import JobConflictError
from tracestore.jobs import resemblance
from tracestore.jobs.resemblance import COMMON_ROWS, EVIDENCE, Sample
from tracestore.jobs.shelf_rows import (
    ids_of,
    open_shelf,
    places_on_disk,
    read_places,
)
from tracestore.storage.columnar import columns
from tracestore.storage.columnar.digests import (
    CONTENT,
    VALUES,
    are_continuous,
    looks_random,
    row_digests,
)
from tracestore.storage.columnar.nonfinite import by_form, float_size
from tracestore.storage.columnar.rows import Rows
from tracestore.storage.columnar.tally import as_floats
from tracestore.storage.columnar.unpacking import VariableIndex
from tracestore.storage.fs.folder import LocalFolder
from tracestore.storage.manifest.records import ShelfEntry
from tracestore.storage.manifest.scan import FolderScan
from tracestore.trace.site import OBSERVED

#: A file is recognized by this many of its first traces.
HEAD = 16
#: A file is compared with at most this many stored files whose first columns resemble its own.
_MOST_COMPARED = 8
_APART = "import it into a folder of its own, and join the two with `tracestore sort`"


class Digests(NamedTuple):
    """Two digests for each of some traces: `values` covers its choices and observations, and
    `content` covers everything in it."""

    values: np.ndarray
    content: np.ndarray

    @classmethod
    def of(cls, chunks: Iterable[Rows]) -> Digests:
        pairs = [(row_digests(rows, VALUES), row_digests(rows, CONTENT)) for rows in chunks]
        return cls(*map(np.concatenate, zip(*pairs)))

    def both(self) -> set[int]:
        """Returns the digests of both kinds, since a correction may lie in a trace's tags, and a
        trace may have nothing but tags."""
        return {*self.values.tolist(), *self.content.tolist()}


class FileMarks(NamedTuple):
    """What a plan records about a part's file: digests of its name, its location and its bytes.

    A digest that isn't known is empty.
    """

    name: str = ""
    location: str = ""
    checksum: str = ""

    @classmethod
    def parse(cls, text: str) -> FileMarks:
        names, _, checksum = text.partition(" ")
        name, _, location = names.partition("/")
        return cls(name, location, checksum)

    def __str__(self) -> str:
        return f"{self.name}/{self.location} {self.checksum}".strip()


class Incoming(NamedTuple):
    """A file to import.

    Attributes:
        where: The file's location, for messages.
        origin: The number with which the ids of its traces begin.
        head: The file's first traces.
        read: Yields all the file's traces.
    """

    where: str
    marks: FileMarks
    origin: int
    head: Rows
    read: Callable[[], Iterable[Rows]]


class Imported:
    """A shelf of an earlier import.

    Attributes:
        marks: What the job's plan records about the file that the shelf came from.
        origin, row: The start of the id of the shelf's first trace.
        head: The digests of its first traces.
        signatures: The signatures of the columns of its first traces.
        sites: The sites of its first trace.
    """

    def __init__(self, found: FolderScan, entry: ShelfEntry, marks: FileMarks) -> None:
        self._folder, self.entry, self.marks = found.folder, entry, marks
        start = _start_of(found.folder.location(), entry)
        self.origin, self.row, self.head, self.signatures, self.sites = start

    @cached_property
    def sample(self) -> Sample:
        """A sample of the shelf's columns, in the order of writing."""
        with open_shelf(self._folder, self.entry) as shelf:
            indices = np.flatnonzero(resemblance.is_sampled(np.arange(self.entry.count)))
            places = places_on_disk(shelf, indices)
            ranks = places.argsort().argsort()  # These undo the order on disk.
            sample = resemblance.sample_of(read_places(shelf, places))
        return {key: column[ranks] for key, column in sample.items()}

    @cached_property
    def digests(self) -> Digests:
        """The digests of all the shelf's traces, in the order of writing."""
        with open_shelf(self._folder, self.entry) as shelf:
            digests, order = Digests.of(shelf.scan()), shelf.order
        return digests if order is None else Digests(*(each[order] for each in digests))

    @cached_property
    def is_varied(self) -> bool:
        """Whether few of the shelf's traces are equal, so that other runs would seldom match
        them."""
        return len(np.unique(self.digests.content)) >= 0.9 * self.entry.count


class EarlierImports:
    """The shelves of a destination's finished imports.

    Attributes:
        first_rows: For each origin, the row at which its first shelf starts.
    """

    def __init__(self, location: str, shelves: Iterable[Imported]) -> None:
        self._location = location
        self._by_row = defaultdict[int, list[Imported]](list)
        self._by_digest = defaultdict[int, list[Imported]](list)
        self._by_signature = defaultdict[int, list[Imported]](list)
        self._by_location = defaultdict[str, list[Imported]](list)
        self.first_rows: dict[int, int] = {}
        for shelf in shelves:
            if not shelf.row:  # Only the latest file that lay at a location is remembered.
                self._by_location[shelf.marks.location].clear()
            self._by_location[shelf.marks.location].append(shelf)
            for signature in shelf.signatures:
                self._by_signature[signature].append(shelf)
            self._by_row[shelf.row].append(shelf)
            self.first_rows.setdefault(shelf.origin, shelf.row)
            if not shelf.row:
                for digest in shelf.head.both():
                    self._by_digest[digest].append(shelf)

    def count_held(self, file: Incoming) -> tuple[int, bool]:
        """Returns how many of a file's first traces came from its earlier versions, and whether
        those are all. Raises JobConflictError if the file has changed in another way."""
        held, whole = self._count_equal(file)
        # If some of its own shelves are stored, it has passed these checks before.
        before = [] if file.origin in self.first_rows else self._by_location[file.marks.location]
        if held and not whole and any(shelf.row >= held for shelf in before):
            raise changed(self._location, file.where)
        if not held:
            self._refuse_corrected(file, before)
        return held, whole

    def _refuse_corrected(self, file: Incoming, before: list[Imported]) -> None:
        """Raises if a file is a copy of an earlier one, or is related to the one that it has
        replaced, whose shelves are `before`."""
        signatures = resemblance.signatures(resemblance.sample_of([file.head]))
        alike = Counter(s for each in signatures for s in self._by_signature.get(each, [])[::-1])
        suspects = [
            s for s, n in alike.most_common(_MOST_COMPARED) if n > 1 and s.origin != file.origin
        ]
        if not suspects and not before:
            return
        sample, digests = _survey(file)
        if any(resemblance.is_copy(shelf.sample, sample) for shelf in suspects):
            raise changed(self._location, file.where)
        if before and (
            resemblance.is_related(before[0].sample, sample)
            or (are_continuous(file.head) and _share_most_rows(before, digests))
        ):
            raise changed(self._location, file.where, "give it another name, and it appends")

    def _count_equal(self, file: Incoming) -> tuple[int, bool]:
        """Returns how many of a file's first traces are stored, and whether those are all. Raises
        JobConflictError if it goes on with most of the rows of a stored file."""
        head = Digests.of([file.head])
        common = Counter(shelf for each in head.both() for shelf in self._by_digest.get(each, ()))
        continuous = bool(common) and are_continuous(file.head)
        suspects = [
            shelf
            for shelf, count in common.items()
            if np.array_equal(shelf.head.content, head.content[: shelf.entry.count])
            or (
                (continuous or shelf.marks.name == file.marks.name)
                and count >= min(shelf.entry.count, file.head.count)
            )
        ]
        held, total, origin = 0, None, None
        if suspects:
            new, sites = Digests.of(file.read()), _sites(file.head.cut(0, 1))
            total = len(new.content)
        while suspects and held != total:
            rest = Digests(*(each[held:] for each in new))
            alike = [
                shelf
                for shelf in suspects
                if np.array_equal(shelf.digests.content, rest.content[: shelf.entry.count])
                and (held or shelf.sites == sites)
            ]
            equal = [
                shelf
                for shelf in alike
                if continuous
                or shelf.origin == origin
                or _information(shelf.digests.content) >= EVIDENCE
                or (shelf.marks.name == file.marks.name and (held or shelf.is_varied))
            ]
            if not equal:
                for shelf in suspects:
                    named = shelf.marks.name == file.marks.name
                    if (
                        shelf.origin == origin
                        or (named and shelf in alike)  # It has grown, or begins alike by chance.
                        or _repeats_most_rows(file, rest, shelf, continuous)
                    ):
                        raise changed(self._location, file.where)
                break
            longest = max(equal, key=lambda shelf: shelf.entry.count)
            held, origin = held + longest.entry.count, longest.origin
            suspects = [shelf for shelf in self._by_row[held] if shelf.origin != file.origin]
            suspects = [shelf for shelf in suspects if shelf.origin == origin] or [
                shelf for shelf in suspects if self.first_rows[shelf.origin] == held
            ]
        return held, held == total


def changed(location: str, file: str, remedy: str = _APART) -> JobConflictError:
    """Returns the error for a file of which the destination seems to hold another version."""
    return JobConflictError(
        f"{location} seems to hold another version of {file}; import all the files into a new "
        f"folder, or leave that one out. If they are different runs, {remedy}"
    )


def refuse_snapshots(files: Iterable[Incoming]) -> None:
    """Raises if one of an import's files begins with all the traces of another, as when a job
    saves its results so far under a new name each time."""
    alike = defaultdict[bytes, dict[str, Callable[[], Iterable[Rows]]]](dict)
    for file in files:
        if are_continuous(file.head):
            alike[row_digests(file.head).tobytes()][file.where] = file.read
    for readers in (readers for readers in alike.values() if len(readers) > 1):
        digests = {where: Digests.of(read()) for where, read in readers.items()}
        names = sorted(digests, key=lambda where: len(digests[where].values))
        for shorter, longer in itertools.combinations(names, 2):
            some, more = digests[shorter], digests[longer]
            start = more.values[: len(some.values)]
            grown = len(start) < len(more.values) and np.array_equal(some.values, start)
            if grown or np.array_equal(some.content, more.content):
                raise JobConflictError(
                    f"{longer} begins with all the traces of {shorter}; leave out the latter"
                )


def refuse_sorted(
    found: FolderScan,
    ids: Mapping[tuple[int, int, int | None], str],
    files: Iterable[Incoming],
) -> None:
    """Raises if a sort in the folder holds a trace with one of these ids, or the first traces of
    one of these files. The sort has lost the order in which the rest would be compared."""

    def refusal(file: str) -> JobConflictError:
        return JobConflictError(
            f"a sort in {found.folder.location()} already holds traces of {file}; leave that "
            "file out, or import into the unsorted dataset and sort it again"
        )

    sorts = (job for job in found.finished if job.plan.kind == "sort")
    entries = [e for job in sorts for e in job.shelves or () if e.name not in found.damage]
    wanted, heads = np.array([row for _, row, _ in ids] + [*range(HEAD)], np.uint64), set[int]()
    for entry in entries:
        with open_shelf(found.folder, entry) as shelf:
            for number, keys in enumerate(shelf.scan(keys_only=True)):
                own = ids_of(keys)
                for origin, row, check in own[np.isin(own["row"], wanted)].tolist():
                    if where := ids.get((origin, row, check)) or ids.get((origin, row, None)):
                        raise refusal(where)
                if len(first := np.flatnonzero(own["row"] < HEAD)):
                    heads.update(row_digests(shelf.rows(number).take(first)).tolist())
    if not entries:
        return
    for file in files:
        held = [digest in heads for digest in row_digests(file.head).tolist()]
        most = 2 * sum(held) > len(held) and not _has_discrete_outcomes(file.head)
        if (all(held) or most) and are_continuous(file.head):
            raise refusal(file.where)


@lru_cache(maxsize=1 << 12)
def _start_of(path: str, entry: ShelfEntry) -> tuple[int, int, Digests, set[int], list[bytes]]:
    """Returns the origin, row, head, signatures and sites of an `Imported` shelf.

    The result is cached, since a program may import thousands of files one at a time.
    """
    with open_shelf(LocalFolder(path), entry) as shelf:
        places = places_on_disk(shelf, np.arange(min(HEAD, entry.count)))
        head = Rows.join(list(read_places(shelf, places))).take(places.argsort().argsort())
    first = head.cut(0, 1)
    origin, row, _ = columns.IDENTITY_STRUCT.unpack(first.data(columns.IDENTITY))
    signatures = set() if row else resemblance.signatures(resemblance.sample_of([head]))
    return origin, row, Digests.of([head]), signatures, _sites(first)


def _survey(file: Incoming) -> tuple[Sample, np.ndarray]:
    """Reads a file, and returns a sample of its columns and the digests of all its traces."""
    digests: list[np.ndarray] = []

    def sampled() -> Iterator[Rows]:
        start = 0
        for rows in file.read():
            digests.append(row_digests(rows))
            numbers = np.arange(start, start := start + rows.count)
            yield rows.take(np.flatnonzero(resemblance.is_sampled(numbers)))

    return resemblance.sample_of(sampled()), np.concatenate(digests)


def _repeats_most_rows(file: Incoming, rest: Digests, shelf: Imported, continuous: bool) -> bool:
    """Says whether the rest of a file has more of a shelf's traces than a replicate would have."""
    named, discrete = shelf.marks.name == file.marks.name, _has_discrete_outcomes(file.head)
    if not (continuous or (named and shelf.is_varied)):
        return False
    if not _mostly_equal(shelf.digests, rest, named and continuous and not discrete):
        return False
    may_replicate = discrete and not shelf.row
    return not (may_replicate and resemblance.has_other_events(shelf.sample, _survey(file)[0]))


def _share_most_rows(shelves: list[Imported], digests: np.ndarray) -> bool:
    """Says whether some shelves and a file share half of the shorter one's traces, in any order."""
    old = np.concatenate([shelf.digests.values for shelf in shelves])
    enough = max(COMMON_ROWS, min(len(old), len(digests)) / 2)
    return shelves[0].is_varied and len(np.intersect1d(old, digests)) >= enough


def _sites(rows: Rows) -> list[bytes]:
    return [rows.site_table.texts[number] for number in rows.site_ids()]


def _information(digests: np.ndarray) -> float:
    """Returns minus the log of the chance that other runs give this very sequence of traces."""
    counts = np.unique(digests, return_counts=True)[1]
    return float(-(counts * np.log(counts / len(digests))).sum())


def _has_discrete_outcomes(rows: Rows) -> bool:
    """Says whether traces have observations, and only discrete ones. Other runs at the same
    parameters then repeat many of the traces by chance."""
    variables = VariableIndex(rows)
    continuous = [
        float_size(site) and looks_random(as_floats(variables.values(group, site), site)).any()
        for group, site in by_form(variables, np.arange(len(variables.sites)))
        if site.kind == OBSERVED
    ]
    return bool(continuous) and not any(continuous)


def _mostly_equal(old: Digests, new: Digests, half_is_enough: bool) -> bool:
    """Says whether two files share too many distinct traces to be different runs."""
    count = min(len(old.values), len(new.values))
    common = max(len(np.intersect1d(first, second)) for first, second in zip(old, new))
    allowed = (count - 1) // 2 if half_is_enough else max(count // 20, count > 2)
    return count - common <= allowed
