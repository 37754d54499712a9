"""Defines the flags of `tracestore report`, gathers its findings and writes the page."""

from __future__ import annotations

from contextlib import closing
from pathlib import Path
from typing import Any

import click

from tracestore.cli import console, options
from tracestore.cli.report.census import take_census
from tracestore.cli.report.forecast import Setting, forecast
from tracestore.cli.report.inspection import inspect
from tracestore.cli.report.page import render
from tracestore.storage.fs import atomic
from tracestore.storage.manifest.records import MANIFEST, parse_name

_COUNT: dict[str, Any] = {"type": click.IntRange(min=1), "show_default": True, "metavar": "N"}


@click.command()
@click.argument("path", metavar="DIR")
@click.option(
    "-o",
    "--output",
    required=True,
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE.html",
    help="The page to write.",
)
@click.option("--batch-size", default=64, help="Traces in each rank's batch.", **_COUNT)
@click.option("--mix", help="Runs of neighbours in a batch, in place of the shuffle.", **_COUNT)
@click.option("--world-size", default=1, help="Ranks that train together.", **_COUNT)
@options.allow_incomplete
@options.storage_options
def report(
    path: str, output: Path, batch_size: int, mix: int | None, world_size: int, **opening: Any
) -> None:
    """Write a page on lengths, structures, addresses, bytes and batches."""
    if output.name == MANIFEST or parse_name(output.name):
        raise click.UsageError(f"{output} is named like a dataset's own file; choose a FILE.html")
    if not output.parent.is_dir():
        raise click.UsageError(f"there is no folder {output.parent} to write {output.name} in")
    store = options.open_store(path, **opening)
    findings = None
    with closing(store.connections):
        if store.count:
            census = take_census(store)
            setting = Setting(batch_size, mix and min(mix, batch_size), world_size)
            batches = forecast(store, census, setting)
            findings = census, batches, inspect(store, census.mean_length)
    page = render(store, findings).encode()
    if output.exists() and not output.is_file():  # A pipe or a device can't be replaced.
        output.write_bytes(page)
    else:
        atomic.publish(output.resolve(), page, replace=True)
    console.say(f"{output}, {console.size_text(len(page))}", "wrote")
