"""Looks at what a job has written, for faults that are no damage: every byte is as it was given."""

from __future__ import annotations

import logging
import warnings
from bisect import bisect_right
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from itertools import chain, groupby, repeat

from tracestore.errors import CorruptDatasetError
from tracestore.jobs.draws import Draws, Repeat, draws_of, fixed_observations, picked
from tracestore.storage.columnar.rows import Rows
from tracestore.storage.columnar.site_table import SiteTable
from tracestore.storage.fs.folder import Folder
from tracestore.storage.manifest.records import Job, ShelfEntry
from tracestore.storage.manifest.scan import FolderScan
from tracestore.storage.shelf.connections import Connections
from tracestore.storage.shelf.reader import Shelf

logger = logging.getLogger(__name__)

# A generator that was copied starts again where a shelf does, so the first traces of shelves tell.
_SHELVES, _OTHER_JOBS = 24, 4
_TRACES, _FEWEST_TRACES, _SAMPLE_BYTES = 32, 8, 1 << 20
# With only two copies, in a model whose number of draws varies, it takes more traces.
_THOROUGH_SHELVES, _THOROUGH_TRACES = 3, 256
_FEW_EFFECTIVE = 0.1
_NAMED = 5
_SEEDS_ITSELF = "if the model seeds a generator or makes one with a fixed seed, remove that"


def report_results(
    found: FolderScan, job: Job, sites: set[bytes], written: Collection[int]
) -> None:
    """Warns of what is suspect in a job that has just been finished.

    Args:
        found: The folder just before that.
        written: The parts that this process made.
    """
    folder, doubts = found.folder, []
    if job.plan.kind == "generate":
        with suppress(CorruptDatasetError):  # Readers and `verify` report that.
            site_table = SiteTable(sorted(sites | found.sites), folder.location())
            draws = _sample(folder, _chosen_shelves(job, written, found.finished), site_table)
            doubts += [repeats_text(draws.repeats())]
            doubts += constants_texts(draws, folder, [job])
    if job.totals is not None:
        if job.totals.nonfinite:
            doubts.append(f"values are NaN or infinite: {nonfinite_text(job.totals.nonfinite)}")
        if (size := job.totals.effective_sample_size) is not None:
            text = f"the weights have {weights_text(size, job.count)}"
            logger.info("%s: %s", folder.location(), text)
            if size < _FEW_EFFECTIVE * job.count:
                doubts.append(f"{text}, so whatever uses the weights rests on few traces")
    for doubt in filter(None, doubts):
        warnings.warn(f"{folder.location()}: {doubt}", stacklevel=2)


def repeats_text(repeats: dict[str, Repeat]) -> str:
    """Empty if there are none."""
    for address, example in repeats.items():
        whose = "" if example.same_seed else " of another seed"
        return (
            f"traces repeat one another's values at {_listed(list(map(repr, repeats)))}, so they "
            f"aren't independent: trace {example.second:,} has the {address!r} of trace "
            f"{example.first:,}{whose}. The model draws from a generator that starts again in each "
            "process or shelf: a Sobol engine, one in native code or, under an earlier release, a "
            "frozen scipy distribution. Seed it in every run from torch's, numpy's or Python's "
            "global generator, and generate again"
        )
    return ""


def constants_texts(draws: Draws, folder: Folder, jobs: Sequence[Job]) -> Iterator[str]:
    """Of choices that don't vary in the sample, and of jobs whose observations never do."""
    if choices := draws.constant_choices():
        yield (
            f"the choices at {_listed(list(map(repr, choices)))} have a continuous distribution, "
            f"but one value in all traces that were compared; {_SEEDS_ITSELF}"
        )
    for job in jobs:
        if observed := fixed_observations(_scan(folder, job.shelves or ())):
            yield (
                f"no observation ever varies in the job {job.plan.id}: all its traces have the "
                f"same {_listed(list(map(repr, observed)))}. Observe what the run simulated and "
                f"not fixed data, and {_SEEDS_ITSELF}"
            )


def nonfinite_text(counts: dict[str, int]) -> str:
    commonest = sorted(counts, key=lambda address: -counts[address])
    return _listed([f"{counts[address]:,} at {address!r}" for address in commonest])


def weights_text(size: float, count: int) -> str:
    return f"an effective sample size of {size:,.1f} in {count:,} traces"


def _listed(items: list[str]) -> str:
    more = f" and {len(items) - _NAMED:,} more" if len(items) > _NAMED else ""
    return ", ".join(items[:_NAMED]) + more


def _chosen_shelves(job: Job, written: Collection[int], others: Sequence[Job]) -> list[ShelfEntry]:
    """Those with which a process is likely to have begun: the job's first, the first of a resumed
    run, and the first of other jobs."""
    shelves = list(job.shelves or ())
    own = [entry for entry in shelves if entry.part in written]
    firsts = [each.shelves[0] for each in others if each.plan.kind == "generate" and each.shelves]
    chosen = shelves[:1] + own[:2] + firsts[-_OTHER_JOBS:] + shelves[:_SHELVES] + own[:_SHELVES]
    return list(dict.fromkeys(chosen))


def _sample(folder: Folder, entries: Sequence[ShelfEntry], site_table: SiteTable) -> Draws:
    with closing(Connections(1)) as connections:
        shelves = (Shelf(folder, entry, connections, site_table) for entry in entries)
        counts = chain([_THOROUGH_TRACES] * _THOROUGH_SHELVES, repeat(_TRACES))
        return draws_of(chain.from_iterable(map(_first_traces, shelves, counts)))


def _first_traces(shelf: Shelf, most: int) -> Iterator[Rows]:
    index, order, total = shelf.index, shelf.order, shelf.entry.count
    affordable = _SAMPLE_BYTES * total // max(sum(index.sizes), 1)
    count = min(max(affordable, _FEWEST_TRACES), most, total)
    places = range(count) if order is None else sorted(order[:count].tolist())
    for block, own in groupby(places, partial(bisect_right, index.ends)):
        yield picked(shelf.rows(block), [place - shelf.span(block)[0] for place in own])


def _scan(folder: Folder, entries: Sequence[ShelfEntry]) -> Iterator[Rows]:
    for entry in entries:
        with closing(Shelf(folder, entry, Connections(1))) as shelf:
            yield from shelf.scan()
