"""How long a training loop waits for data, and how fast later epochs are read from memory.

`waiting` runs a loop whose step sleeps, as a step on a GPU leaves the CPU free, and which takes the
latents and the observation of each batch. The time spent waiting is whatever that loop takes beyond
the same number of bare sleeps, so it includes every delay that the reading thread causes. Each turn
opens the dataset afresh, and runs the first epoch and two later ones.

`later epochs` has no step. It compares with numpy's `take` on arrays in memory, with a permutation
for each epoch. dense is larger than the default `memory_limit`, so here it gets 1 GB.
"""

import time
from functools import partial

import numpy as np
import torch

import tracestore as ts
from benchmarks import harness, workloads
from benchmarks.harness import TABLE_BATCH_SIZE, TABLES

STEP_SECONDS = {"table": 0.001, "dense": 0.008}
MEMORY_LIMITS = {"table": {}, "dense": {"memory_limit": "1GB"}}
SLEEPS = 200


def epoch_seconds(batches, step):
    start = time.perf_counter()
    for batch in batches:
        batch["theta"], batch["x"]
        time.sleep(step)
    return time.perf_counter() - start


def waiting(make, step):
    """Returns the share of the first epoch, and of two later ones, that is spent waiting."""
    loader, idle = make(), [{"theta": None, "x": None}] * SLEEPS
    seconds, bare = [], [epoch_seconds(idle, step)]
    for _ in range(3):
        seconds.append(epoch_seconds(loader, step))
        bare.append(epoch_seconds(idle, step))
    asleep = np.median(bare) / SLEEPS * len(loader)
    return {"first epoch": 1 - asleep / seconds[0], "later": 1 - asleep / np.mean(seconds[1:])}


def take_from(theta, x):
    order = np.random.default_rng().permutation(len(x))
    for start in range(0, len(x), TABLE_BATCH_SIZE):
        rows = order[start : start + TABLE_BATCH_SIZE]
        torch.from_numpy(theta.take(rows, axis=0)), torch.from_numpy(x.take(rows, axis=0))
    return len(x)


def later_epochs(name, path, count, repeats):
    """Returns the traces a second, and for each turn our speed as a multiple of numpy's."""
    loader = ts.make_loader(ts.OfflineDataset(path, **MEMORY_LIMITS[name]), TABLE_BATCH_SIZE)
    arrays = [np.asarray(each) for each in getattr(workloads, name)(count)]
    runners = {
        "tracestore": partial(harness.touch_table, loader),
        "numpy": partial(take_from, *arrays),
    }
    for run in runners.values():
        run()
    rates = harness.turns(runners, repeats, lambda _: None)
    rates["ratio"] = np.divide(*rates.values()).tolist()
    return {label: harness.spread(each) for label, each in rates.items()}


def main():
    options = harness.arguments(__doc__, TABLES, 3, table_rows=1_000_000, dense_rows=40_000)
    results = {}
    for name in options.workloads:
        count = getattr(options, f"{name}_rows")
        path = harness.sorted_copy(options.data, name, count)
        loaders = {
            "waiting": lambda path=path: ts.make_loader(ts.OfflineDataset(path), TABLE_BATCH_SIZE),
            "waiting for a stream": partial(ts.TraceStream, path, TABLE_BATCH_SIZE),
        }
        results[name] = {"later epochs": later_epochs(name, path, count, 3 * options.repeats)}
        for label, make in loaders.items():
            turns = [waiting(make, STEP_SECONDS[name]) for _ in range(options.repeats)]
            results[name][label] = harness.spreads(turns)
        for title, figures in results[name].items():
            print(f"{name}, {title}")
            for label, figure in figures.items():
                print(
                    "  {:<16}{median:>14,.3f}   ({min:,.3f} to {max:,.3f})".format(label, **figure)
                )
    harness.save(options, "waiting", results)


if __name__ == "__main__":
    main()
