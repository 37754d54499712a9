"""Implements `tracestore import` and `tracestore export`."""

from __future__ import annotations

from typing import Any

import click

from tracestore.cli import console, options
from tracestore.cli.outcome import report_outcome
from tracestore.messages import counted


def _pairs(ctx: click.Context, param: click.Parameter, texts: tuple[str, ...]) -> dict[str, str]:
    """Parses the values of a repeatable KEY=VALUE flag into a dict."""
    renamed: dict[str, str] = {}
    for text in texts:
        old, _, new = text.partition("=")
        if not old or not new:
            raise click.BadParameter(f"expected {param.metavar}, not {text!r}")
        if renamed.setdefault(old, new) != new:
            raise click.BadParameter(f"{old!r} is given twice")
    return renamed


def _groups(ctx: click.Context, param: click.Parameter, texts: tuple[str, ...]) -> dict[str, Any]:
    return {name: columns.split(",") for name, columns in _pairs(ctx, param, texts).items()}


def _separator(ctx: click.Context, param: click.Parameter, text: str | None) -> str | None:
    return "\t" if text in ("tab", r"\t") else text


def _repeatable(*names: str, text: str, metavar: str = "NAME", **more: Any) -> Any:
    return click.option(*names, metavar=metavar, multiple=True, help=f"{text} Repeatable.", **more)


@click.command("import")
@click.argument("sources", metavar="SRC...", nargs=-1, required=True)
@click.argument("destination", metavar="DST")
@click.option("--split", metavar="NAME", help="Which split of an info file to take.")
@_repeatable("--select", text="A member or array to keep; by default all.")
@_repeatable("--rename", metavar="OLD=NEW", callback=_pairs, text="Give one another name.")
@_repeatable("--latent", "latents", text="Make one a controlled choice.")
@_repeatable("--tag", "tags", text="Make an array, or a column of text, a tag.")
@_repeatable(
    "--group",
    "groups",
    metavar="NAME=COLUMNS",
    callback=_groups,
    text="Stack columns into a vector, as in 'theta=theta_*' or theta=mass,spin.",
)
@_repeatable("--shared", text="An array that all traces share, to keep in the metadata.")
@click.option(
    "--separator", metavar="CHAR", callback=_separator, help="What separates a text table's cells."
)
@click.option("--decimal", metavar="CHAR", help="A text table's decimal mark (.).")
@click.option("--encoding", metavar="NAME", help="A text table's encoding, such as cp1252.")
@click.option("--skip-rows", metavar="N", default=0, help="Lines above a text table.")
@click.option("--no-header", is_flag=True, help="Read a text table as one array.")
@_repeatable("--drop-tag", "drop_tags", text="Leave out a tag of a pyprob dataset.")
@click.option(
    "--unnamed-weights",
    type=click.Choice(["keep", "drop"]),
    help="What to do with the weights of variables that pyprob's pruning removed.",
)
@options.storage_options
@options.workers
@options.scheduler
def import_(
    sources: tuple[str, ...], destination: str, workers: int, scheduler: str | None, **job: Any
) -> None:
    """Convert arrays, tables, WebDataset shards or a pyprob dataset.

    Arrays and tables are .npy, .npz, HDF5, zarr, .pt, Parquet or text files. SRC is a folder, a
    file, a glob or a brace pattern; for shards also their _info.json or wdinfo.json. The same
    command again finishes an interrupted import.
    """
    from tracestore.interop.convert import convert

    job["header"] = not job.pop("no_header")
    with options.engine("importing", workers, scheduler) as engine:
        convert(sources, destination, engine=engine, **job)
    report_outcome(destination)


@click.command()
@click.argument("source", metavar="SRC")
@click.argument("destination", metavar="DST")
@click.option(
    "--format",
    type=click.Choice(["webdataset", "hdf5", "parquet"]),
    default="webdataset",
    help="By default webdataset. hdf5 takes traces of one shape.",
)
@click.option("--split", metavar="NAME", default="train", help="What to call the files (train).")
@click.option("--num-traces-per-file", type=int, help="How many traces a shard holds.")
@click.option("--compress", is_flag=True, help="Use gzip, for shards or HDF5.")
@options.storage_options
@options.workers
@options.scheduler
def export(source: str, destination: str, workers: int, scheduler: str | None, **job: Any) -> None:
    """Write a dataset as WebDataset shards, an HDF5 file or a Parquet file.

    DST is a folder, or a file such as traces.h5 or traces.parquet. The same command again
    finishes an interrupted export.
    """
    from tracestore.interop.export import export as run

    with options.engine("exporting", workers, scheduler) as engine:
        paths = run(source, destination, engine=engine, **job)
    size = console.size_text(sum(path.stat().st_size for path in paths))
    held = f"{destination} has the split {job['split']} in {counted(len(paths), 'shard')}"
    text = held if job["format"] == "webdataset" else f"wrote {paths[0]}"
    console.say(f"{text}, {size}", "done:", "green")
