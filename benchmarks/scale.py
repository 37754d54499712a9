"""Opening, sampling, sorting and streaming at scale, and what more workers give.

Each figure about memory comes from a fresh process, and is its growth after the imports.
"""

import multiprocessing
import shutil
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import islice, product

import numpy as np
import psutil
import torch

import tracestore as ts
from benchmarks import harness
from benchmarks.harness import BATCH_SIZE, OBSERVATIONS, race, touch

MB = 1e6
ADDRESSES = 24_000


def main():
    options = harness.arguments(
        __doc__, tiny_traces=15_000_000, distinct_traces=200_000, traces=20_000
    )
    results = {}
    for step in (tiny, distinct, shelves, balance, sorting, streaming, workers):
        results[step.__name__] = step(options)
        print(step.__name__, results[step.__name__], flush=True)
    harness.save(options, "scale", results)


def tiny(options):
    """Tiny traces of eight structures, in 750 shelves."""

    def write(writer):
        random, rows = np.random.default_rng(0), options.tiny_traces // 750
        for _ in range(750):
            for length, count in enumerate(random.multinomial(rows, [1 / 8] * 8), 1):
                latents = {f"z{n}": random.random(count, np.float32) for n in range(length)}
                writer.add_arrays(latents, {"y": random.random(count, np.float32)})

    return opened(options, f"tiny-{options.tiny_traces}", options.tiny_traces, write)


def distinct(options):
    """Traces that nearly all differ in structure, with 24,000 long addresses, in 750 shelves."""

    def write(writer):
        prior, value = torch.distributions.Normal(0.0, 1.0), torch.tensor(0.5)
        stem = (
            "[forward(xt::xarray_container<xt::uvector<double>>)+0x5f; Generator::Generate()+0x36; "
        )
        pool = [ts.Variable(f"{stem}Decay::{n}]", value, prior) for n in range(ADDRESSES)]
        seen, random = ts.Variable("y", value, kind="observed"), np.random.default_rng(0)
        for row in random.integers(ADDRESSES, size=(options.distinct_traces, 8)).tolist():
            choices = dict.fromkeys(row[: 3 + row[0] % 6])
            writer.add(ts.Trace([*(pool[n] for n in choices), seen]))

    return opened(options, f"distinct-{options.distinct_traces}", options.distinct_traces, write)


def opened(options, name, count, write):
    raw, path = options.data / name, options.data / f"{name}-sorted"
    if not (raw / "manifest.json").exists():
        shutil.rmtree(raw, ignore_errors=True)
        with ts.TraceWriter(raw, num_traces_per_file=-(-count // 750)) as writer:
            write(writer)
    ts.sort_dataset(raw, path, num_files=750)
    return {**fresh(first_batch, path), **fresh(epoch_memory, path)}


def fresh(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def resident():
    for name in ts.__all__:
        getattr(ts, name)
    return psutil.Process().memory_info().rss / MB


def first_batch(path):
    base, start = resident(), time.perf_counter()
    dataset = ts.OfflineDataset(path)
    result = {"open s": time.perf_counter() - start, "open MB": resident() - base}
    loader = ts.make_loader(dataset, BATCH_SIZE, rank=511, world_size=1024)
    batch = next(iter(loader))
    touch([batch], ["y"]), batch.by_address()
    return {**result, "first batch s": time.perf_counter() - start, "then MB": resident() - base}


def epoch_memory(path):
    """A whole epoch in one process; then the private memory of two workers after 2,000 batches."""
    base, dataset = resident(), ts.OfflineDataset(path)
    loader = ts.make_loader(dataset, BATCH_SIZE)
    batches, result = iter(loader), {}
    for share, steps in (("10%", 1), ("50%", 4), ("100%", 6)):
        touch(islice(batches, steps * len(loader) // 10), ["y"])
        result[f"MB after {share}"] = resident() - base
    loader = ts.make_loader(
        ts.OfflineDataset(path), BATCH_SIZE, num_workers=2, multiprocessing_context="fork"
    )
    touch(islice(loader, 2000), ["y"])
    private = max(child.memory_full_info().uss for child in psutil.Process().children())
    return {**result, "MB in a worker": private / MB}


def shelves(options):
    """One shelf against 200 with room for 8 open ones."""
    results = {}
    for name in options.workloads:
        one, many = (
            ts.OfflineDataset(
                harness.sorted_copy(options.data, name, options.traces, n), max_open_files=8
            )
            for n in (1, 200)
        )
        runners = {
            label: partial(touch, ts.make_loader(dataset, BATCH_SIZE), OBSERVATIONS[name])
            for label, dataset in (("one shelf", one), ("200 shelves", many))
        }
        results[name] = race(runners, 3)
    return results


def balance(options):
    """The slowest rank's controlled choices in a step over the mean rank's, averaged."""
    results = {}
    for name in options.workloads:
        dataset = ts.OfflineDataset(harness.sorted_copy(options.data, name, options.traces))
        parts = (range(len(dataset))[n : n + 4096] for n in range(0, len(dataset), 4096))
        lengths = np.concatenate([dataset.__getitems__(p).packed().offsets.diff() for p in parts])
        results[name] = {}
        for world, mix in product((8, 64), (None, 4)):
            make = partial(ts.DistributedTraceBatchSampler, dataset, BATCH_SIZE, mix=mix)
            samplers = [make(rank=rank, world_size=world) for rank in range(world)]
            work = np.array([[lengths[b].sum() for _ in range(3) for b in s] for s in samplers])
            results[name][f"{world} ranks, mix={mix}"] = float((work.max(0) / work.mean(0)).mean())
    return results


def sorting(options):
    """Decay at two sizes, with a memory limit of a fifth of either one's bytes on disk."""
    small, large = (harness.generated(options.data, "decay", options.traces // n) for n in (10, 1))
    results = {}
    for label, limit in (
        ("tight", harness.size_of(small) // 5),
        ("roomy", harness.size_of(large) // 5),
    ):
        results[label] = {"limit MB": limit / MB}
        for size, source in (("small", small), ("large", large)):
            results[label][size] = fresh(timed_sort, source, options.data / "scratch", limit)
    return results


def timed_sort(source, destination, limit):
    shutil.rmtree(destination, ignore_errors=True)
    result = watched(lambda: ts.sort_dataset(source, destination, memory_limit=limit))
    return {**result, "data MB": harness.size_of(source) / MB}


def streaming(options):
    """The peak memory of an epoch of a stream with a limit of 16 MB, on ten times the data."""
    return {
        name: {
            size: fresh(streamed, harness.generated(options.data, name, options.traces // n), name)
            for size, n in (("small", 10), ("large", 1))
        }
        for name in options.workloads
    }


def streamed(path, name):
    return watched(
        lambda: touch(ts.TraceStream(path, BATCH_SIZE, memory_limit="16MB"), OBSERVATIONS[name])
    )


def watched(function):
    base = peak = resident()
    process, done = psutil.Process(), threading.Event()

    def watch():
        nonlocal peak
        while not done.wait(0.005):
            peak = max(peak, process.memory_info().rss / MB)

    watcher = threading.Thread(target=watch)
    watcher.start()
    start = time.perf_counter()
    function()
    seconds = time.perf_counter() - start
    done.set()
    watcher.join()
    return {"s": seconds, "peak MB": peak - base}


def workers(options):
    """Generating gauss with one worker and with two."""
    scratch = options.data / "scratch"

    def generate(count):
        return lambda: len(
            ts.save_dataset(
                harness.model("gauss"), scratch, options.traces // 2, seed=0, workers=count
            )
        )

    runners = {"one": generate(1), "two": generate(2)}
    return race(runners, 2, lambda label: shutil.rmtree(scratch, ignore_errors=True))


if __name__ == "__main__":
    main()
