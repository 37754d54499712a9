"""Prints the closing lines of a command that wrote to a dataset."""

from __future__ import annotations

from tracestore.cli import console
from tracestore.jobs.results import weights_text
from tracestore.storage.fs.folder import LocalFolder
from tracestore.storage.manifest.scan import scan_folder
from tracestore.storage.manifest.totals import Totals


def report_outcome(path: str) -> None:
    """Prints what a dataset now holds, its failed runs and weights, and what is unfinished."""
    found = scan_folder(LocalFolder(path))
    shelves = [entry for job in found.finished for entry in job.shelves or ()]
    if shelves:
        count, size = sum(e.count for e in shelves), sum(e.size for e in shelves)
        text = f"{path} has {console.holding_text(count, len(shelves))}, {console.size_text(size)}"
        console.say(text, "done:", "green")
    if failures := sum(len(job.failures) for job in found.finished):
        console.say(f"{failures:,} failed runs were drawn again, which changes the prior", "note:")
    totals = Totals.added(job.totals for job in found.finished)
    if totals and (effective := totals.effective_sample_size) is not None:
        text = weights_text(effective, sum(job.count for job in found.finished))
        console.say(f"the weights have {text}", "note:")
    for job in found.jobs:
        if job.shelves is None:
            console.say(found.describe_unfinished(job.plan), "incomplete:", "yellow")
    for error in found.damage.values():
        console.say(error, "incomplete:", "yellow")
