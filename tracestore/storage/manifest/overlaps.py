"""Finds finished jobs that may hold the same traces. Jobs never leave a folder in that state, but
copying one dataset over another does."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tracestore.storage.manifest.records import Job, Plan


def overlaps(jobs: Sequence[Job], location: str) -> dict[str, str]:
    """Returns a message for each job that overlaps another, by its id, which says what to do.

    The jobs come in the dataset's order.
    """
    plans, found = [job.plan for job in jobs], {}
    for first, second, why in (*_beside_a_sort(plans), *_overlapping(plans), *_imported(jobs)):
        found[first.id] = found[second.id] = (
            f"the {first.kind} job {first.id} and the {second.kind} job {second.id} in {location} "
            f"{why}, as when one dataset is copied over another; set one aside with "
            "`tracestore repair --abandon JOB`"
        )
    return found


def _beside_a_sort(plans: list[Plan]) -> Iterator[tuple[Plan, Plan, str]]:
    """Yields each job that can't share a folder with a sort or a map, with that job and the reason.
    A sort or a map begins in an empty folder, or replaces all that was there."""
    for sort in (plan for plan in plans if plan.is_derived):
        merged = set(sort.merged)
        for other in (plan for plan in plans if plan is not sort):
            if other.mark in merged:
                verb = "sorted" if sort.kind == "sort" else "mapped"
                yield other, sort, f"overlap, since the first was {verb} into the second"
            elif other.sequence <= sort.sequence:
                yield other, sort, f"may overlap, since the {sort.kind} stands beside older work"


def _imported(jobs: Sequence[Job]) -> Iterator[tuple[Plan, Plan, str]]:
    """Yields each pair of imports that hold the same file, with the reason."""
    owners: dict[str, Plan] = {}
    for job in (job for job in jobs if job.plan.kind == "import"):
        parts = {entry.part for entry in job.shelves or ()}
        for part, start in enumerate(job.plan.starts):
            if start and part in parts and owners.setdefault(start, job.plan) is not job.plan:
                yield owners[start], job.plan, "hold the same imported file"


def _overlapping(plans: list[Plan]) -> Iterator[tuple[Plan, Plan, str]]:
    """Yields each pair of generating jobs that hold the same traces of a seed, with the reason."""
    spans = []
    for place, plan in enumerate(plans):
        match plan.kind, plan.options:
            case "generate", {"seed": int(seed), "start": int(start), "num_traces": int(stop)}:
                spans.append((seed, start, stop, place))
    furthest: dict[int, tuple[int, int]] = {}
    for seed, start, stop, place in sorted(spans):
        end, owner = furthest.get(seed, (start, place))
        if start < end:
            yield plans[owner], plans[place], f"both hold trace {start:,} of seed {seed}"
        furthest[seed] = max((end, owner), (stop, place))
