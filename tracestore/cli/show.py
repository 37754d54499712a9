"""Implements `tracestore show`, which prints one trace."""

from __future__ import annotations

from typing import Any

import click

from tracestore.cli import console, options


# A negative index would otherwise be taken for a flag.
@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("path", metavar="DIR")
@click.argument("index", type=int)
@click.option("--full", is_flag=True, help="Print every variable, and whole addresses.")
@options.allow_incomplete
@options.storage_options
def show(path: str, index: int, full: bool, **opening: Any) -> None:
    """Print one trace as a table. A negative INDEX counts from the end."""
    # These import torch, which `tracestore --help` shouldn't wait for.
    from tracestore.loading.dataset import OfflineDataset
    from tracestore.trace.trace import trace_lines

    with OfflineDataset(path, **opening) as dataset:
        try:
            trace = dataset[index]
        except IndexError as error:
            raise click.UsageError(str(error)) from None
    for line in trace_lines(trace, full):
        console.say(line)
