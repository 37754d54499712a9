"""How well the default order shuffles, how much it reads, and how fast reads by index are.

Each rank reads whole blocks. A tiny dataset has too few of them to go round, so several ranks read
it several times in an epoch.
"""

from functools import partial
from itertools import islice

import psutil
from torch.utils.data import DataLoader, random_split

import tracestore as ts
from benchmarks import harness
from benchmarks.harness import BATCH_SIZE, OBSERVATIONS, TABLE_BATCH_SIZE, TABLES

LOADERS = {"loader": ts.make_loader, "stream": ts.TraceStream}


def main():
    sizes = {"traces": 20_000, "table_rows": 1_000_000, "dense_rows": 40_000}
    options = harness.arguments(__doc__, (*OBSERVATIONS, *TABLES), **sizes)
    results = {}
    for step in (draws, bytes_read, by_index):
        results[step.__name__] = step(options)
        print(step.__name__, results[step.__name__], flush=True)
    harness.save(options, "shuffling", results)


def folder(options, name):
    count = getattr(options, f"{name}_rows" if name in TABLES else "traces")
    return harness.sorted_copy(options.data, name, count, files=10)


def draws(options):
    """What a batch of 64 on a sorted sweep is worth in independent draws, on the worst rank.

    The table is 2.4 times the default buffer, and `dense` ten times.
    """
    results = {}
    for name in TABLES:
        dataset = ts.OfflineDataset(folder(options, name))
        for label, make in {**LOADERS, "mix=4": partial(ts.make_loader, mix=4)}.items():
            for world in (1, 8):
                loaders = (
                    make(dataset, BATCH_SIZE, rank=r, world_size=world) for r in range(world)
                )
                # Enough batches that chance doesn't decide which rank is the worst.
                results[f"{name}, {label}, {world} ranks"] = min(
                    harness.independent_draws(
                        batch["theta"][:, 0]
                        for _ in range(-(-600 // len(loader)))
                        for batch in loader
                    )
                    for loader in loaders
                )
    return results


def bytes_read(options):
    """What all ranks together read from files in an epoch, over the dataset's size.

    It counts SQLite's pages and every shelf's index. Workers divide a rank's blocks between them.
    """
    results = {}
    for name in options.workloads:
        path = folder(options, name)
        for label, make in LOADERS.items():
            for world in (1, 8):
                before = psutil.Process().io_counters().read_chars
                for rank in range(world):
                    sum(map(len, make(ts.OfflineDataset(path), 1024, rank=rank, world_size=world)))
                read = psutil.Process().io_counters().read_chars - before
                results[f"{name}, {label}, {world} ranks"] = read / harness.size_of(path)
    return results


def by_index(options):
    """Rows a second of the table through PyTorch's own shuffling, once it is in the cache."""
    dataset = ts.OfflineDataset(folder(options, "table"))
    parts = {"shuffle=True": dataset, "random_split": random_split(dataset, [0.9, 0.1])[0]}
    runners = {}
    for label, part in parts.items():
        loader = DataLoader(part, TABLE_BATCH_SIZE, shuffle=True, collate_fn=ts.collate)
        runners[label] = partial(harness.touch_table, loader)
    harness.touch_table(islice(loader, 100))
    return harness.race(runners, 2)


if __name__ == "__main__":
    main()
