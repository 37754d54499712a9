"""Implements `tracestore sort`, which merges datasets into a sorted one."""

from __future__ import annotations

from typing import Any

import click

from tracestore.cli import options
from tracestore.cli.outcome import report_outcome
from tracestore.jobs.sort import DEFAULT_MEMORY
from tracestore.jobs.sort import sort as run


@click.command()
@click.argument("sources", metavar="SRC...", nargs=-1, required=True)
@click.argument("destination", metavar="DST")
@click.option("--num-traces-per-file", type=int, help="How many traces a file holds.")
@click.option("--num-files", type=int, help="How many files the sorted dataset has.")
@click.option("--begin-file-index", type=int, help="The first file that this process writes.")
@click.option("--end-file-index", type=int, help="This process stops before this file.")
@click.option(
    "--memory-limit",
    default=str(DEFAULT_MEMORY),
    help="The memory for sorting, such as 512MB; by default 1GiB.",
)
@click.option("--overwrite", is_flag=True, help="Replace what the destination holds.")
@click.option("--drop-duplicates", is_flag=True, help="Keep one of each trace that comes twice.")
@options.allow_incomplete
@options.storage_options
@options.workers
@options.scheduler
def sort(
    sources: tuple[str, ...], destination: str, workers: int, scheduler: str | None, **job: Any
) -> None:
    """Merge datasets into one that is sorted by structure."""
    with options.engine("sorting", workers, scheduler) as engine:
        run(sources, destination, engine=engine, **job)
    report_outcome(destination)
