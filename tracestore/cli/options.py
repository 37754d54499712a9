"""Defines the flags that several commands share, and builds the objects that they describe."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import click

from tracestore.cli import console
from tracestore.jobs.executors.engine import Engine
from tracestore.storage.fs.opening import open_folder
from tracestore.storage.manifest.snapshot import take_snapshot
from tracestore.storage.store import Store


class Json(click.ParamType):
    """The type of a flag whose value is JSON text for a `kind`, which is list or dict."""

    name = "json"

    def __init__(self, kind: type) -> None:
        self._kind = kind

    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        try:
            parsed = json.loads(value) if isinstance(value, str) else value
        except ValueError as error:
            self.fail(f"not JSON: {error}", param, ctx)
        if not isinstance(parsed, self._kind):
            self.fail(f"expected a JSON {'list' if self._kind is list else 'object'}", param, ctx)
        return parsed


storage_options = click.option(
    "--storage-options", type=Json(dict), help="For a URL, fsspec's options as a JSON object."
)
allow_incomplete = click.option(
    "--allow-incomplete", is_flag=True, help="Read what there is of an incomplete dataset."
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
workers = click.option("--workers", type=int, default=1, help="Processes on this machine.")
scheduler = click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster.")


@contextmanager
def engine(verb: str, workers: int, scheduler: str | None = None) -> Iterator[Engine]:
    """Yields the engine that `--workers` and `--scheduler` ask for, with a progress display."""
    with ExitStack() as stack:
        client = None if scheduler is None else stack.enter_context(_dask_client()(scheduler))
        yield Engine(workers, client, stack.enter_context(console.progress(verb)))


def open_store(path: str, allow_incomplete: bool, storage_options: dict[str, Any] | None) -> Store:
    """Opens a dataset without importing torch, using the flags of these names."""
    folder = open_folder(path, storage_options)
    return Store([take_snapshot(folder, allow_incomplete=allow_incomplete)])


def _dask_client() -> Callable[[str], Any]:
    try:
        from distributed import Client
    except ImportError:
        raise click.UsageError("--scheduler needs Dask: install tracestore's dask extra") from None
    return Client
