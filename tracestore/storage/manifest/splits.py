"""The splits that a part came from. A saved part keeps them, so it splits as the part did."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from tracestore.storage.manifest.records import Plan


class Split(NamedTuple):
    """One part of a split: its seed, and where its fraction begins and ends between 0 and 1."""

    seed: int
    start: float
    stop: float


def splits_of(plan: Plan) -> tuple[Split, ...]:
    """Returns the splits that a job's traces came from, the first one first."""
    stored, splits = plan.options.get("splits"), []
    for each in stored if isinstance(stored, list) else ():
        match each:
            case [int(seed), float(start), float(stop)]:
                splits.append(Split(seed, start, stop))
    return tuple(splits)


def common_splits(sources: Sequence[Sequence[Split]]) -> list[Split]:
    """Returns the splits that still leave traces out once these sources are merged."""
    common = []
    for level in map(set, zip(*sources)):
        seeds, starts, stops = zip(*level)
        if len(set(seeds)) > 1 or math.fsum(stops) - math.fsum(starts) > 1 - 1e-6:
            break
        common.append(Split(seeds[0], min(starts), max(stops)))
    return common
