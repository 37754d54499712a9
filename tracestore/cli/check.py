"""Implements `tracestore check`, which finds out why a loader hangs or is slow."""

from __future__ import annotations

import importlib
import json
import os
import signal
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from typing import Any

import click

from tracestore.cli import console, options
from tracestore.cli.stages import StageResult, Stages
from tracestore.errors import TraceStoreError
from tracestore.jobs.executors.supervision import ChildResult, supervise
from tracestore.storage.fs.folder import is_url

_SHAPES_SHOWN = 12
_SMALL_SUB_BATCH = 2
_NETWORK = "the store is unreachable or overloaded; check the URL, the endpoint and the network"
#: The likely cause of an error, by its class or a phrase in its message. The first match wins.
_CAUSES = {
    "DatasetNotFoundError": "the path or URL isn't that of a dataset's folder",
    "CorruptDatasetError": "files are damaged or missing; `tracestore verify` lists them",
    "IncompleteDatasetError": "a job is unfinished; finish it, or give --allow-incomplete",
    "FormatVersionError": "a later release of tracestore wrote the dataset",
    "PermissionError": "access is denied; check the files' permissions, or the credentials",
    "ConnectionError": _NETWORK,
    "ImportError": "a package that this kind of URL needs isn't installed",
    "MemoryError": "memory ran out; lower the batch size or the number of workers",
    "Too many open files": "the limit on open files is too low; raise it with `ulimit -n`",
    "shared memory": "/dev/shm is too small for the workers' batches; in Docker, raise --shm-size",
    "No space left": "a disk is full: that of TRACESTORE_CACHE_DIR, or /dev/shm with workers",
    "Killed": "a worker was killed, usually for lack of memory; use fewer workers",
    "exited unexpectedly": "a worker crashed or was killed; use fewer workers if memory is short",
}


@click.command()
@click.argument("path", metavar="DATASET")
@click.option("--batch-size", type=click.IntRange(1), default=64, show_default=True)
@click.option(
    "--num-workers",
    type=click.IntRange(0),
    default=2,
    show_default=True,
    help="The worker processes of the last stage.",
)
@click.option(
    "--batches",
    type=click.IntRange(1),
    default=200,
    show_default=True,
    help="How many batches each stage reads.",
)
@click.option(
    "--timeout",
    type=click.FloatRange(0, min_open=True),
    default=60,
    show_default=True,
    help="Seconds after which a stage is stopped.",
)
@click.option("--stream", is_flag=True, help="Load through a TraceStream.")
@click.option(
    "--multiprocessing-context",
    type=click.Choice(["fork", "forkserver", "spawn"]),
    help="How workers are started.",
)
@options.as_json
@options.allow_incomplete
@options.storage_options
def check(
    path: str,
    batch_size: int,
    num_workers: int,
    batches: int,
    timeout: float,
    stream: bool,
    multiprocessing_context: str | None,
    as_json: bool,
    **opening: Any,
) -> None:
    """Find out why a loader hangs or crawls.

    Reads raw blocks, then through a loader, then through workers, each within a time limit.
    """
    stages = Stages(
        path, batch_size, batches, timeout / 2, stream, multiprocessing_context, opening
    )
    results: dict[str, StageResult] = {}
    warnings: dict[str, None] = {}
    failure = None
    for name, work in _plan(stages, num_workers):
        outcome = supervise(work, timeout)
        warnings.update(dict.fromkeys(outcome.warnings))
        if outcome.result is None:
            problem, cause = _diagnose(name, outcome, timeout, is_url(path))
            failure = {"stage": name, "problem": problem, "cause": cause}
            break
        results[name] = outcome.result
        if not as_json:
            console.say(_describe(outcome.result), f"{name + ':':<8}", "green")
    notes = [*list(warnings)[-3:], *_advice(results, stages, num_workers)]
    if as_json:
        done = {name: asdict(result) for name, result in results.items()}
        report = {"ok": not failure, "stages": done, "failure": failure, "notes": notes}
        print(json.dumps(report, indent=2))
    else:
        _show(results, notes, failure)
    if failure:
        raise TraceStoreError(f"the {failure['stage']} stage failed: {failure['problem']}")


def _plan(stages: Stages, workers: int) -> Iterator[tuple[str, Any]]:
    """Yields the name and the function of each stage, in the order in which they run."""
    yield "raw", stages.raw
    # Importing torch is slow, so it is done once here, outside the stages' time limits.
    importlib.import_module("tracestore.loading.loader")
    yield "loader", partial(stages.loader, 0)
    if workers:
        yield "workers", partial(stages.loader, workers)


def _diagnose(stage: str, outcome: ChildResult, timeout: float, remote: bool) -> tuple[str, str]:
    """Returns what went wrong in a failed stage, and its likely cause."""
    if outcome.error is not None:
        kinds, message = outcome.error
        found = (cause for sign, cause in _CAUSES.items() if sign in kinds or sign in message)
        # A worker's error comes with its whole traceback.
        problem = message.strip().rpartition("\n")[2] or kinds[0]
        return problem, next(found, f"unknown; a {kinds[0]} was raised while {outcome.doing}")
    if outcome.exit_code is not None:
        problem = f"its process ended with status {outcome.exit_code} while {outcome.doing}"
        if outcome.exit_code == -signal.SIGKILL:
            return problem, "it was killed, usually for lack of memory"
        return problem, "a native library crashed"
    problem = f"it was still {outcome.doing} after {timeout:g} s"
    if remote and (stage == "raw" or outcome.warnings):
        return problem, f"{_NETWORK}. If shelves are only large, raise --timeout"
    if stage == "raw":
        return problem, "the file system doesn't answer; look for a stalled mount or a busy disk"
    if stage == "workers":
        return problem, (
            "reading works without workers, so they are stuck or slow to start; try another "
            "--multiprocessing-context or fewer workers, and look at the room in /dev/shm"
        )
    if remote:
        return problem, "the first batches need many shelves; try --stream, which needs few"
    return problem, "a loader reads the keys of every unsorted shelf; sort them, or try --stream"


def _advice(results: dict[str, StageResult], stages: Stages, workers: int) -> Iterator[str]:
    """Yields the reasons why a loader that works may still be slow."""
    if (alone := results.get("loader")) is None:
        return
    if not results["raw"].is_sorted and not stages.stream:
        yield "the dataset isn't sorted; `tracestore sort` makes it quicker to open and to read"
    if stages.batch_size / (alone.sub_batches or 1) < min(_SMALL_SUB_BATCH, stages.batch_size):
        yield "few traces share a structure; by_address() and packed() suit them, not sub_batches"
    if (together := results.get("workers")) is None:
        return
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    if cores and workers > cores:
        yield f"{workers} workers share {cores} cores; use fewer"
    if 0 < (together.traces_per_second or 0) < (alone.traces_per_second or 0):
        yield "the loader is quicker without workers: sending a batch costs more than reading it"


def _describe(result: StageResult) -> str:
    text = f"{result.traces:,} traces, the first after {result.first_seconds:.2f} s"
    if result.traces_per_second is not None:
        text += f", then {result.traces_per_second:,.0f} a second"
    if result.sub_batches is not None:
        text += f", {result.sub_batches:.1f} sub-batches a batch"
    return text


def _show(
    results: dict[str, StageResult], notes: list[str], failure: dict[str, str] | None
) -> None:
    shapes = list(results.get("loader", StageResult()).shapes.items())
    for address, shape in shapes[:_SHAPES_SHOWN]:
        console.say(f"{address} {shape}", "shape:  ")
    if len(shapes) > _SHAPES_SHOWN:
        console.say(f"and {len(shapes) - _SHAPES_SHOWN:,} more addresses", "shape:  ")
    for note in notes:
        console.say(note, "note:   ", "yellow")
    if failure:
        console.say(f"the {failure['stage']} stage: {failure['problem']}", "failed: ", "red")
        console.say(failure["cause"], "likely cause:")
    else:
        console.say("every stage passed", "ok:     ", "green")
