"""Refuses a job whose traces repeat one another's draws, or says what is suspect in them."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from itertools import chain, repeat

import numpy as np

from tracestore.errors import CorruptDatasetError, RepeatedDrawsError
from tracestore.jobs.draws import (
    WHOLE_NUMBERS,
    DrawDigests,
    Repeat,
    draws_of,
    fixed_observations,
)
from tracestore.jobs.shelf_rows import (
    open_shelf,
    places_on_disk,
    read_places,
)
from tracestore.messages import quoted
from tracestore.storage.columnar.rows import Rows
from tracestore.storage.fs.folder import Folder
from tracestore.storage.manifest.records import Job, ShelfEntry
from tracestore.storage.manifest.scan import FolderScan
from tracestore.storage.shelf.connections import Connections
from tracestore.storage.shelf.reader import Shelf
from tracestore.storage.store import Store

# A copied generator starts again where a shelf does, so the first traces of shelves are compared.
_SHELVES, _OTHER_JOBS = 24, 4
_TRACES, _FEWEST_TRACES, _SAMPLE_BYTES = 32, 8, 1 << 20
# A few shelves give more traces, to catch two copies in a model whose number of draws varies.
_THOROUGH_SHELVES, _THOROUGH_TRACES = 3, 256
_SEEDS_ITSELF = "if the model seeds a generator or makes one with a fixed seed, remove that"


def refuse_repeats(
    found: FolderScan, job: Job, written: Collection[int], is_drawn: Callable[[float], bool]
) -> bool:
    """Raises if a job's traces repeat draws, and warns of values that are merely suspect.

    Args:
        found: The folder before the job is recorded as finished.
        written: The parts that this process made.
        is_drawn: Says whether a number of some size may come from a generator with a fixed seed.

    Returns:
        Whether two traces have the same value, one that looks drawn at random.
    """
    with suppress(CorruptDatasetError):  # Readers and `verify` report that.
        own, others = _chosen_shelves(job, written, found.finished)
        draws = _sample(found.folder, own)
        doubts, refused = judge(draws, fixed_in(found.folder, job), is_drawn)
        if others and not refused:
            earlier = _sample(found.folder, others)
            draws.update(earlier)
            known = earlier.repeats()
            if repeats := {a: each for a, each in draws.repeats().items() if a not in known}:
                doubts, refused = [repeats_text(repeats)], True
        if refused:
            raise RepeatedDrawsError("; ".join(doubts))
        for doubt in doubts:
            warnings.warn(f"{found.folder.location()}: {doubt}", stacklevel=2)
        return draws.has_equal_values()
    return False


def refuse_repeats_between(store: Store) -> None:
    """Raises if the sources of a sort have different seeds, and yet repeat one another's draws."""
    if len(store.snapshots) < 2:
        return
    firsts: dict[object, tuple[Folder, Sequence[ShelfEntry]]] = {}
    for snapshot in store.snapshots:
        for job in snapshot.jobs:
            if job.plan.kind == "generate" and job.shelves:
                firsts.setdefault(job.plan.options.get("seed"), (snapshot.folder, job.shelves[:1]))
    if len(firsts) < 2:
        return
    draws, known = DrawDigests(), set[str]()
    for folder, entries in list(firsts.values())[:_SHELVES]:
        own = _sample(folder, entries)
        known.update(own.repeats())
        draws.update(own)
    if repeats := {a: each for a, each in draws.repeats().items() if a not in known}:
        raise RepeatedDrawsError(repeats_text(repeats))


def judge(
    draws: DrawDigests, observed: list[str], is_drawn: Callable[[float], bool]
) -> tuple[list[str], bool]:
    """Returns what is suspect in some traces, and whether they must be refused for it.

    A value that never varies may have been fixed on purpose. It is taken for a repeated draw if it
    looks random, and the model either seeds a generator or makes one and the same trace.

    Args:
        observed: The addresses of the observations, if these are the same in all traces.
    """
    if repeats := draws.repeats():
        return [repeats_text(repeats)], True
    choices = draws.constant_choices()
    choice, observation = (
        max(map(draws.drawn_size, own), default=0) for own in (choices, observed)
    )
    one_trace = choice and (observed or not draws.has_observations)
    too_narrow = choice >= WHOLE_NUMBERS
    refused = one_trace or too_narrow or any(map(is_drawn, filter(None, (choice, observation))))
    return list(constants_texts(choices, [observed])), bool(refused)


def repeats_text(repeats: dict[str, Repeat]) -> str:
    """Returns a message about some repeated draws, or empty text if there are none."""
    for address, example in repeats.items():
        whose = "" if example.same_seed else " of another seed"
        return (
            f"traces repeat one another's values at {quoted(repeats)}, so they "
            f"aren't independent: trace {example.second:,} has the {address!r} of trace "
            f"{example.first:,}{whose}. The model draws from a generator that starts again in each "
            "process or run, such as a Sobol engine, one in native code or one with a fixed seed. "
            "Seed it in every run from torch's, numpy's or Python's global generator, and "
            "generate again"
        )
    return ""


def constants_texts(choices: list[str], observations: Iterable[list[str]]) -> Iterator[str]:
    """Describes the choices that never vary, and for each job the observations that never do."""
    if choices:
        yield (
            f"the choices at {quoted(choices)} are continuous, but have one "
            f"value in all traces that were compared; {_SEEDS_ITSELF}, and if the prior is too "
            "narrow for float32, give it float64 parameters"
        )
    for observed in observations:
        if observed:
            yield (
                "no observation ever varies: all traces have the same "
                f"{quoted(observed)}. Observe what the run simulated and "
                f"not fixed data, and {_SEEDS_ITSELF}"
            )


def fixed_in(folder: Folder, job: Job) -> list[str]:
    """Returns the observed addresses if all of a job's traces have the same observations."""
    return fixed_observations(_scan(folder, job.shelves or ()))


def _chosen_shelves(
    job: Job, written: Collection[int], others: Sequence[Job]
) -> tuple[list[ShelfEntry], list[ShelfEntry]]:
    """Returns the shelves of this job and of earlier ones with which a process is likely to have
    begun.

    For this job those are its first shelves, and the first that this process wrote. For an earlier
    job it is the first shelf.
    """
    shelves = list(job.shelves or ())
    own = [entry for entry in shelves if entry.part in written]
    firsts = [each.shelves[0] for each in others if each.plan.kind == "generate" and each.shelves]
    chosen = shelves[:1] + own[:2] + shelves[:_SHELVES] + own[:_SHELVES]
    return list(dict.fromkeys(chosen)), firsts[-_OTHER_JOBS:]


def _sample(folder: Folder, entries: Sequence[ShelfEntry]) -> DrawDigests:
    """Returns the digests of the first traces of some shelves."""
    with closing(Connections(1)) as connections:
        shelves = (Shelf(folder, entry, connections) for entry in entries)
        counts = chain([_THOROUGH_TRACES] * _THOROUGH_SHELVES, repeat(_TRACES))
        return draws_of(chain.from_iterable(map(_first_traces, shelves, counts)))


def _first_traces(shelf: Shelf, most: int) -> Iterator[Rows]:
    total = shelf.entry.count
    affordable = _SAMPLE_BYTES * total // max(sum(shelf.index.sizes), 1)
    count = min(max(affordable, _FEWEST_TRACES), most, total)
    return read_places(shelf, places_on_disk(shelf, np.arange(count)))


def _scan(folder: Folder, entries: Sequence[ShelfEntry]) -> Iterator[Rows]:
    for entry in entries:
        with open_shelf(folder, entry) as shelf:
            yield from shelf.scan()
