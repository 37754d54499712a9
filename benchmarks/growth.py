"""What reading and generating cost for each unit of work, at a usual size and at ten times it."""

import gc
import os
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch.distributions import Normal

import tracestore as ts
from benchmarks import harness
from benchmarks.scale import fresh, watched
from tracestore.cli.main import run
from tracestore.inference import InferenceNetwork
from tracestore.simulate.randomness.generators import PrivateGenerators


def main():
    options = harness.arguments(
        __doc__,
        choices=10_000,
        variables=100_000,
        addresses=2400,
        rows=100_000,
        traces=4700,
        modules=500,
    )
    cases = (
        (batch_lookup, options.choices),
        (trace_lookup, options.choices),
        (long_trace, options.variables),
        (packed, options.addresses),
        (column_filter, options.rows),
        (stack, options.rows // 50),
        (many_lengths, options.traces),
        (long_lengths, 10 * options.traces),
        (emulator, options.modules),
        (generator_search, options.modules),
    )
    options.data.mkdir(parents=True, exist_ok=True)
    results = {}
    for case, usual in cases:
        figures = {}
        for size in (usual, 10 * usual):
            with tempfile.TemporaryDirectory(dir=options.data) as folder:
                figures[str(size)] = case(folder, size)
        results[case.__name__] = {"unit": case.__doc__, **figures}
        print(case.__name__, results[case.__name__], flush=True)
    harness.save(options, "growth", results)


def microseconds(function, units):
    gc.collect()
    start = time.process_time()
    function()
    return 1e6 * (time.process_time() - start) / units


def choices(count):
    value, prior = torch.zeros(()), Normal(0.0, 1.0)
    return [ts.Variable(f"z{n}", value, prior) for n in range(count)]


def stored(folder, traces):
    with ts.TraceWriter(folder) as writer:
        for trace in traces:
            writer.add(trace)
    return ts.OfflineDataset(folder)


def batch_lookup(folder, length):
    """Microseconds for each address, to get its values from a sub-batch of 4 traces."""
    [sub] = ts.collate([ts.Trace(choices(length))] * 4).sub_batches
    return microseconds(lambda: [sub[address] for address in sub.addresses], length)


def trace_lookup(folder, length):
    """Microseconds for each address, to get its value from a trace."""
    trace = ts.Trace(choices(length))
    return microseconds(lambda: [trace[f"z{n}"] for n in range(length)], length)


def long_trace(folder, length):
    """Microseconds for each variable, for a new process to open a dataset and build its trace."""
    stored(folder, [ts.Trace(choices(length))])
    return fresh(read_first, folder, length)


def read_first(folder, length):
    dataset = ts.OfflineDataset
    return microseconds(lambda: dataset(folder)[0], length)


def packed(folder, addresses):
    """Microseconds for each trace of 8 choices, for packed(dataset.addresses)."""
    pool, rows = choices(addresses), np.arange(max(addresses, 51_200)).reshape(-1, 8) % addresses
    dataset = stored(folder, (ts.Trace(pool[n] for n in row) for row in rows.tolist()))
    batches = list(ts.make_loader(dataset, 64))
    for batch in batches:  # As after the first epoch, when every address has been looked up.
        batch.packed(dataset.addresses)
    return microseconds(
        lambda: [batch.packed(dataset.addresses) for batch in batches], len(dataset)
    )


def column_filter(folder, rows):
    """Microseconds for each row, for filter(where=..., batched=True)."""
    dataset = ts.OfflineDataset(harness.generated(Path(folder), "table", rows))
    tests = {"theta": lambda theta: theta[:, 1] > 0}
    return microseconds(partial(dataset.filter, where=tests, batched=True), rows)


def stack(folder, rows):
    """Megabytes at the peak of stack(), beyond those of its result. A row has 16 kB."""
    return fresh(stack_peak, harness.generated(Path(folder), "dense", rows)) - rows * 4096 * 4 / 1e6


def stack_peak(path):
    return watched(lambda: ts.OfflineDataset(path).stack("x"))["peak MB"]


def many_lengths(folder, traces):
    """Megabytes at the peak, for observations of 1 to 10,000 floats, which average 20 kB."""
    return peaks(folder, traces, 10_000)


def long_lengths(folder, longest):
    """Megabytes at the peak, for 100 observations of up to so many floats."""
    return peaks(folder, 100, longest)


def peaks(folder, traces, longest):
    random = np.random.default_rng(0)
    values = (random.standard_normal(n, np.float32) for n in random.integers(1, longest, traces))
    path = Path(folder, "dataset")
    stored(path, (ts.Trace([*choices(1), ts.Variable("y", y, kind="observed")]) for y in values))
    return {job: fresh(peak, job, path) for job in ("statistics", "report", "network")}


def peak(job, path):
    jobs = {
        "statistics": lambda: ts.OfflineDataset(path).statistics(),
        "report": lambda: run(["report", str(path), "-o", f"{path}.html"]),
        "network": lambda: InferenceNetwork(ts.OfflineDataset(path)),
    }
    return watched(jobs[job])["peak MB"]


def holding(modules):
    held = [torch.nn.Linear(1, 1) for _ in range(modules)]
    return lambda: ts.sample("z", Normal(0.0, float(len(held))))


def emulator(folder, modules):
    """CPU-seconds of all processes, for two workers to make 60 runs of a model of torch modules."""
    model, start = holding(modules), sum(os.times()[:4])
    ts.save_dataset(model, folder, 60, num_traces_per_file=5, seed=0, workers=2)
    return sum(os.times()[:4]) - start


def generator_search(folder, modules):
    """Microseconds for each torch module that a model holds, to search it for generators."""
    return microseconds(PrivateGenerators(holding(modules)).refresh, modules)


if __name__ == "__main__":
    main()
