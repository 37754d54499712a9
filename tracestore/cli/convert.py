"""tracestore import and tracestore export"""

from __future__ import annotations

from typing import Any

import click

from tracestore.cli import console, options
from tracestore.cli.outcome import report_outcome


def _pairs(ctx: click.Context, param: click.Parameter, texts: tuple[str, ...]) -> dict[str, str]:
    renamed: dict[str, str] = {}
    for text in texts:
        old, _, new = text.partition("=")
        if not old or not new:
            raise click.BadParameter(f"expected OLD=NEW, not {text!r}")
        if renamed.setdefault(old, new) != new:
            raise click.BadParameter(f"{old!r} is given two new names")
    return renamed


def _repeatable(*names: str, text: str, metavar: str = "NAME", **more: Any) -> Any:
    return click.option(*names, metavar=metavar, multiple=True, help=f"{text} Repeatable.", **more)


@click.command("import")
@click.argument("sources", metavar="SRC...", nargs=-1, required=True)
@click.argument("destination", metavar="DST")
@click.option("--split", metavar="NAME", help="Which split of an info file to take.")
@_repeatable("--select", text="A member or array to keep; by default all.")
@_repeatable("--rename", metavar="OLD=NEW", callback=_pairs, text="Give one another name.")
@_repeatable("--latent", "latents", text="Make one a controlled choice.")
@_repeatable("--drop-tag", "drop_tags", text="Leave out a tag of a pyprob dataset.")
@options.storage_options
@options.workers
@options.scheduler
def import_(
    sources: tuple[str, ...], destination: str, workers: int, scheduler: str | None, **job: Any
) -> None:
    """Convert WebDataset shards, .npz files or a pyprob dataset.

    SRC is a folder, a file, a glob or a brace pattern; for shards also their _info.json or
    wdinfo.json. The same command again finishes an interrupted import.
    """
    from tracestore.interop.convert import convert

    with options.engine("importing", workers, scheduler) as engine:
        convert(sources, destination, engine=engine, **job)
    report_outcome(destination)


@click.command()
@click.argument("source", metavar="SRC")
@click.argument("destination", metavar="DST")
@click.option("--split", metavar="NAME", default="train", help="What to call the shards (train).")
@click.option("--num-traces-per-file", type=int, help="The size of a shard.")
@click.option("--compress", is_flag=True, help="Write .tar.gz files.")
@options.storage_options
@options.workers
@options.scheduler
def export(source: str, destination: str, workers: int, scheduler: str | None, **job: Any) -> None:
    """Write a dataset as WebDataset shards.

    The same command again finishes an interrupted export.
    """
    from tracestore.interop.webdataset.exporter import export as run

    with options.engine("exporting", workers, scheduler) as engine:
        shards = run(source, destination, engine=engine, **job)
    size = console.size_text(sum(shard.stat().st_size for shard in shards))
    text = f"{destination} has the split {job['split']} in {len(shards):,} shards, {size}"
    console.say(text, "done:", "green")
