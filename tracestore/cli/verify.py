"""Implements `tracestore verify` and `tracestore repair`."""

from __future__ import annotations

import json
from dataclasses import asdict
from typing import Any

import click

from tracestore.cli import console, options
from tracestore.errors import CorruptDatasetError, IncompleteDatasetError, TraceStoreError
from tracestore.jobs.repair import repair as run_repair
from tracestore.jobs.verify import verify as run_verify


@click.command()
@click.argument("path", metavar="DIR")
@options.as_json
@options.storage_options
@options.workers
def verify(path: str, as_json: bool, storage_options: dict[str, Any] | None, workers: int) -> None:
    """Check every block and the sort order, and look for repeated draws."""
    with options.engine("verifying", workers) as engine:
        findings = run_verify(path, engine, storage_options)
    if as_json:
        print(json.dumps({"ok": findings.ok, **asdict(findings)}, indent=2))
    else:
        for problem in findings.damaged.values():
            console.say(problem, "damaged:", "red")
        for problem in dict.fromkeys(findings.unfinished.values()):
            console.say(problem, "incomplete:", "yellow")
        for problem in dict.fromkeys(findings.repeated.values()):
            console.say(problem, "repeated:", "red")
        for doubt in findings.warnings:
            console.say(doubt, "warning:", "yellow")
        sound = f"found {console.holding_text(findings.traces, findings.shelves)} sound"
        console.say(sound, *(("ok:", "green") if findings.ok else ()))
    if findings.damaged:
        raise CorruptDatasetError(
            f"damaged files: {len(findings.damaged)}; run `tracestore repair`"
        )
    if findings.unfinished:
        raise IncompleteDatasetError(f"jobs that need attention: {', '.join(findings.unfinished)}")
    if findings.repeated:
        raise TraceStoreError(f"the traces in {path} aren't independent draws")


@click.command()
@click.argument("path", metavar="DIR")
@click.option(
    "--abandon", metavar="JOB", multiple=True, help="Set an unfinished or clashing job aside."
)
@click.option(
    "--accept", metavar="JOB", multiple=True, help="Finish a job with the shelves it has."
)
@options.workers
def repair(path: str, abandon: tuple[str, ...], accept: tuple[str, ...], workers: int) -> None:
    """Rebuild lost records, set damaged shelves aside, and say what is missing.

    Run it while nothing writes to the dataset. It fails if traces are still missing afterwards.
    """
    with options.engine("checking", workers) as engine:
        repairs = run_repair(path, engine, abandon, accept)
    for line in repairs.done:
        console.say(line, "repaired:", "green")
    for line in repairs.missing:
        console.say(line, "missing:", "yellow")
    for line in repairs.overlaps:
        console.say(line, "clash:", "yellow")
    if repairs.overlaps:
        raise CorruptDatasetError(f"{path} still has jobs that clash")
    if repairs.missing:
        raise IncompleteDatasetError(f"{path} is still incomplete")
    console.say("nothing is missing" if repairs.done else "nothing needed repair", "ok:", "green")
