"""Finds finished jobs that may hold the same traces. No job leaves a folder so, but copying one
dataset over another does."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tracestore.storage.records import Job, Plan


def clashes(jobs: Sequence[Job], location: str) -> dict[str, str]:
    """By job id, what it clashes with and the way out. The jobs come in the dataset's order."""
    plans, found = [job.plan for job in jobs], {}
    for first, second, why in (*_beside_a_sort(plans), *_overlapping(plans)):
        found[first.id] = found[second.id] = (
            f"the jobs {first.id} and {second.id} in {location} {why}, as when one dataset is "
            "copied over another; set one aside with `tracestore repair --abandon JOB`"
        )
    return found


def _beside_a_sort(plans: list[Plan]) -> Iterator[tuple[Plan, Plan, str]]:
    """A sort begins in an empty folder or replaces all that was there."""
    for sort in (plan for plan in plans if plan.kind == "sort"):
        for other in plans:
            if other is not sort and other.sequence <= sort.sequence:
                yield other, sort, "may hold the same traces, since a sort stands beside older work"


def _overlapping(plans: list[Plan]) -> Iterator[tuple[Plan, Plan, str]]:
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
