"""The history of a dataset: a plain record for each job and each cut, oldest first.

A *cut* is a choice of some traces, such as a slice, a filter or a part of a split.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from tracestore.storage.checksummed_json import canonical
from tracestore.storage.manifest.records import Plan

Record = dict[str, Any]

_TELLING_OPTIONS = ("model", "function", "seed")


def job_record(plan: Plan) -> Record:
    """Returns what a plan's options tell of its job. Its date, commit and versions are unknown."""
    options = plan.shown
    record = {"kind": plan.kind, "job": plan.id, "date": None, "commit": None, "versions": None}
    record |= {name: options[name] for name in _TELLING_OPTIONS if name in options}
    match options:
        case {"start": int(start), "num_traces": int(stop)}:
            return {**record, "num_traces": stop - start}
    return record


def cut_record(by: str, num_traces: int, of: int) -> Record:
    """Returns the record of a cut that kept `num_traces` traces out of `of`."""
    return {"kind": "cut", "by": by, "num_traces": num_traces, "of": of}


def history_of(plan: Plan, location: str) -> list[Record]:
    """Returns the records of a job's sources and then its own, also if it stored no history."""
    if plan.history:
        return list(plan.history)
    sources = [each for each in plan.sources(location) if each is not plan]
    return [job_record(each) for each in (*sources, plan)]


def joined(histories: Iterable[Iterable[Record]]) -> list[Record]:
    """Returns several histories as one, by date, with each record that they share only once.

    A record never comes before one that it followed. So a cut, which has no date, stays behind the
    job whose traces it chose from.
    """
    found: dict[bytes, tuple[str, Record]] = {}
    for history in histories:
        latest, key = "", b""
        for record in history:
            latest = max(latest, str(record.get("date") or ""))
            # Cuts of different datasets may read alike, so what came before tells them apart.
            key = canonical(record) + (key if record["kind"] == "cut" else b"")
            found.setdefault(key, (latest, record))
    return [record for _, record in sorted(found.values(), key=lambda pair: pair[0])]
