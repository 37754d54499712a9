"""What every benchmark shares: the workloads as datasets, timing, and the file of results."""

import argparse
import gc
import json
import os
import platform
import statistics
import time
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch

import tracestore as ts
from benchmarks import workloads

OBSERVATIONS = {"gauss": ("obs0", "obs1"), "decay": ("calorimeter",), "grammar": ("curve",)}
TABLES = ("table", "dense")
BATCH_SIZE, TABLE_BATCH_SIZE = 64, 256
RESULTS = Path(__file__).parent / "results"
#: The arguments of `posterior` that give a proposal's own runs, however few of them count.
AS_IT_IS = {"refine": 0, "check": False}


def arguments(description, workloads=tuple(OBSERVATIONS), repeats=5, paths=(), **sizes):
    """The shared flags, an optional flag for each path, and an integer flag for each size."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, default=Path("build/benchmarks"))
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument("--workloads", nargs="+", default=list(workloads))
    parser.add_argument("--repeats", type=int, default=repeats)
    for name in paths:
        parser.add_argument("--" + name, type=Path)
    for name, default in sizes.items():
        parser.add_argument("--" + name.replace("_", "-"), type=int, default=default)
    torch.set_num_threads(1)
    return parser.parse_args()


def model(name):
    return partial(getattr(workloads, name), ts.sample, ts.observe, torch.distributions)


def generated(data, name, count):
    """The folder of a workload's traces. They are simulated once and kept."""
    path = data / f"{name}-{count}"
    if name in TABLES:
        if not (path / "manifest.json").exists():
            theta, x = getattr(workloads, name)(count)
            with ts.TraceWriter(path) as writer:
                writer.add_arrays({"theta": theta}, {"x": x})
        return path
    ts.save_dataset(model(name), path, count, 10_000, seed=0, workers=os.cpu_count())
    return path


def sorted_copy(data, name, count, files=1):
    path = data / f"{name}-{count}-sorted-{files}"
    ts.sort_dataset(generated(data, name, count), path, num_files=files, overwrite=True)
    return path


def touch(batches, observations):
    """Makes the per-structure tensors of tracestore's batches, and counts the traces."""
    count = 0
    for batch in batches:
        for sub in batch.sub_batches:
            sub.latents()
            for key in observations:
                sub[key]
        count += len(batch)
    return count


def touch_table(batches):
    count = 0
    for batch in batches:
        batch["theta"], batch["x"]
        count += len(batch)
    return count


def independent_draws(sweeps):
    """How well batches are shuffled: the number of independent draws whose mean varies as much as
    a batch's. `sweeps` has each batch's values of a parameter that goes evenly from -1 to 1."""
    sweeps = [np.asarray(each) for each in sweeps]
    full = max(map(len, sweeps))
    return float(1 / 3 / np.mean([each.mean() ** 2 for each in sweeps if len(each) == full]))


def race(runners, repeats, before=lambda name: None):
    return {name: spread(each) for name, each in turns(runners, repeats, before).items()}


def turns(runners, repeats, before):
    """Traces a second of functions that return how many they did. They take turns, so that the
    machine's changing load falls on all alike."""
    rates = {name: [] for name in runners}
    for _ in range(repeats):
        for name, run in runners.items():
            before(name)
            gc.collect()
            start = time.perf_counter()
            count = run()
            rates[name].append(count / (time.perf_counter() - start))
    return rates


def spread(values):
    return {"median": statistics.median(values), "min": min(values), "max": max(values)}


def spreads(runs):
    """The spread of each figure, over runs that are dicts of figures."""
    return {key: spread([run[key] for run in runs]) for key in runs[0]}


def files_in(path):
    return [each for each in Path(path).rglob("*") if each.is_file()]


def size_of(path):
    return sum(each.stat().st_size for each in files_in(path))


def evict(path):
    """Drops a folder's files from the page cache."""
    for each in files_in(path):
        descriptor = os.open(each, os.O_RDONLY)
        os.fsync(descriptor)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        os.close(descriptor)


def show(title, rates):
    print(title)
    for name, rate in rates.items():
        print(
            "  {:<28}{median:>12,.0f}   ({min:,.0f} to {max:,.0f})".format(name, **rate), flush=True
        )


def save(options, name, results, packages=()):
    settings = {k: v for k, v in vars(options).items() if not isinstance(v, Path)}
    machine = {"cores": os.cpu_count(), "python": platform.python_version()}
    machine.update({package: version(package) for package in ("torch", "numpy", *packages)})
    document = {"settings": settings, "machine": machine, "results": results}
    options.results.mkdir(parents=True, exist_ok=True)
    text = json.dumps(_rounded(document), indent=1)
    (options.results / f"{name}.json").write_text(text + "\n")


def _rounded(value):
    if isinstance(value, dict):
        return {key: _rounded(each) for key, each in value.items()}
    return float(f"{value:.4g}") if isinstance(value, float) else value
