"""tracestore at its defaults beside the other stores at their best: speed, shuffle and size."""

import shutil
import time
from functools import partial
from itertools import chain, islice, repeat

import numpy as np
import torch
from torch.utils.data import DataLoader

import tracestore as ts
from benchmarks import harness, peers, with_pyprob
from benchmarks.harness import OBSERVATIONS, TABLES, race, show, size_of

#: A store that works row by row holds at most so many rows, and may read only so many a turn.
MOST_ROWS, TURN_ROWS = 20_000, 2560
#: The sizes of Arrow's record batches that are tried, in training batches.
RECORD_BATCHES = (1 / 8, 1, 8, 64)
PACKAGES = ("pyprob", "pyarrow", "pylance", "lmdb", "litdata", "webdataset")
ROW_STORES = {
    "LMDB": peers.Lmdb,
    "Lance": peers.Lance,
    "litdata": peers.LitData,
    "webdataset": peers.WebDataset,
}


def main():
    sizes = {"traces": 20_000, "table_rows": 1_000_000, "dense_rows": 40_000, "pyprob_traces": 300}
    # Most peers store decay's images whole, at 98 kB each.
    options = harness.arguments(
        __doc__, (*OBSERVATIONS, *TABLES), repeats=3, decay_traces=6000, **sizes
    )
    results = {}
    for name in options.workloads:
        print(f"\n{time.strftime('%X')} {name}", flush=True)
        try:
            results[name] = Comparison(name, options).run()
        finally:  # The peers' copies of the images take gigabytes.
            shutil.rmtree(options.data / "peers" / name, ignore_errors=True)
        harness.save(options, "stores", results, PACKAGES)  # Each time, since a run is long.


class Comparison:
    def __init__(self, name, options):
        self.name, self.options, self.is_table = name, options, name in TABLES
        size = f"{name}_rows" if self.is_table else f"{name}_traces"
        self.count = getattr(options, size, options.traces)
        self.keys = OBSERVATIONS.get(name, ("x",))
        self.batch_size = harness.TABLE_BATCH_SIZE if self.is_table else harness.BATCH_SIZE
        self.touch = (
            harness.touch_table if self.is_table else partial(harness.touch, observations=self.keys)
        )
        self.root = options.data / "peers" / name
        shutil.rmtree(self.root, ignore_errors=True)
        self.raw = harness.generated(options.data, name, self.count)
        self.sorted = harness.sorted_copy(options.data, name, self.count)
        self.dataset = ts.OfflineDataset(self.sorted)
        self.table = peers.table_of(self.dataset, self.keys)
        self.tensors = peers.table_tensors if self.is_table else peers.split_tensors
        self.peers = self.make_peers()
        if not self.is_table:  # Which way of making tensors is the quicker depends on the data.
            batches = list(islice(self.peers["memmap"].batches(), 40))
            ways = (peers.tensors, peers.split_tensors)
            self.tensors = max(ways, key=lambda way: speed(partial(consume, batches, way)))

    def make_peers(self):
        table, size = self.table, self.batch_size
        made = {"memmap": peers.Memmap(self.root / "memmap", table, size)}
        for suffix, shuffle in (("", True), (", unshuffled", False)):
            mapped = self.root / "arrow", table, size, self.count, None, shuffle
            made[f"Arrow, uncompressed{suffix}"] = peers.Arrow(*mapped)
            counts = [int(size * batches) for batches in RECORD_BATCHES if shuffle or batches >= 1]
            tried = [
                peers.Arrow(self.root / f"lz4-{n}", table, size, n, "lz4", shuffle) for n in counts
            ]
            # A buffer of only a few record batches would be quick, and no shuffle.
            tried = [each for each in tried if not shuffle or each.buffered >= 64] or tried[:1]
            made[f"Arrow, lz4{suffix}"] = max(tried, key=lambda peer: speed(self.reader(peer)))
        if self.count > MOST_ROWS:
            table = peers.take(table, np.arange(0, self.count, self.count // MOST_ROWS))
        return made | {
            name: kind(self.root / name, table, size) for name, kind in ROW_STORES.items()
        }

    def run(self):
        self.check_tensors()
        results = {}
        for step in (self.warm, self.cold, self.two_workers, self.sort):
            results[step.__name__] = step()
            show(f" {time.strftime('%X')} {step.__name__}, traces a second", results[step.__name__])
        arrows = {name: peer for name, peer in self.peers.items() if "lz4" in name}
        results["record batch"] = {name: peer.rows for name, peer in arrows.items()}
        results["bytes"] = self.sizes()
        if self.is_table:
            results["draws"] = self.draws()
        else:
            self.add_pyprob(results)
        for key in results.keys() & {"record batch", "bytes", "draws"}:
            print(f" {key}", {label: round(figure) for label, figure in results[key].items()})
        return results

    def check_tensors(self):
        """Every store must deliver traces that tracestore has, with the very same numbers."""

        def digests(groups):
            rows = (row for group in groups for row in zip(*group))
            return {hash(b"".join(each.numpy().tobytes() for each in row)) for row in rows}

        ours = set()
        for batch in ts.make_loader(self.dataset[:: max(self.count // MOST_ROWS, 1)], 256):
            ours |= digests(
                [sub.latents(), *(sub[k] for k in self.keys)] for sub in batch.sub_batches
            )
        for label, peer in self.peers.items():
            first = islice(peer.batches(), 1 if peer.count < 2 * MOST_ROWS else 20)
            theirs = digests(chain.from_iterable(map(self.tensors, first)))
            assert theirs <= ours if peer.count < 2 * MOST_ROWS else theirs & ours, label

    def ours(self):
        """The loaders at their defaults, which keep a dataset that fits in memory decoded."""
        loaders = {
            "tracestore": ts.make_loader(self.dataset, self.batch_size),
            "tracestore, stream": ts.TraceStream(self.sorted, self.batch_size),
            "tracestore, unsorted": ts.make_loader(ts.OfflineDataset(self.raw), self.batch_size),
        }
        uncached = ts.OfflineDataset(self.sorted, memory_limit=1)
        return loaders | {"tracestore, mix=4": ts.make_loader(uncached, self.batch_size, mix=4)}

    def reader(self, peer):
        """A function that reads for one turn. A slow store goes on where it stopped."""
        if not peer.by_row:
            return lambda: consume(peer.batches(), self.tensors)
        endless = chain.from_iterable(peer.batches() for _ in repeat(None))
        return lambda: consume(islice(endless, TURN_ROWS // self.batch_size), self.tensors)

    def warm(self):
        runners = {label: partial(self.touch, loader) for label, loader in self.ours().items()}
        runners["tracestore, first epoch"] = self.first_epoch()
        runners |= {label: self.reader(peer) for label, peer in self.peers.items()}
        if self.is_table:
            runners["np.memmap[rows]"] = self.indexed_memmap()
        for run in runners.values():
            run()
        return race(runners, self.options.repeats)

    def first_epoch(self):
        """A function that reads and checks every block, as it must if the dataset is large."""
        dataset = ts.OfflineDataset(self.sorted)
        loader = ts.make_loader(dataset, self.batch_size)

        def run():
            dataset.close()
            return self.touch(loader)

        return run

    def indexed_memmap(self):
        """The usual way to write it, which is slower than the `take` of the peer "memmap"."""
        theta, x = (np.load(self.root / f"memmap/{n}.npy", mmap_mode="r") for n in (2, 3))
        theta = theta.reshape(self.count, -1)

        def run():
            for rows in peers.shuffled(
                self.table.structures, self.batch_size, np.random.default_rng()
            ):
                torch.from_numpy(theta[rows]), torch.from_numpy(x[rows])
            return self.count

        return run

    def cold(self):
        """The stores that read whole epochs, with their files dropped from the page cache."""

        def evict(label):
            for each in (self.dataset, *self.peers.values()):
                each.close()
            harness.evict(self.peers[label].path if label in self.peers else self.sorted)

        runners = {"tracestore": partial(self.touch, self.ours()["tracestore"])}
        # Without a copy, the unshuffled file's pages would never be read at all.
        for label in ("memmap", "Arrow, uncompressed", "Arrow, lz4", "Arrow, lz4, unshuffled"):
            runners[label] = self.reader(self.peers[label])
        return race(runners, min(self.options.repeats, 2), evict)

    def two_workers(self):
        loader = ts.make_loader(self.dataset, self.batch_size, num_workers=2)
        runners = {"tracestore": partial(self.touch, loader)}
        for label in ("Arrow, uncompressed", "Arrow, lz4"):
            self.peers[label].close()
            runners[label] = in_workers(self.peers[label], self.tensors)
        rates = {}
        for label in list(runners):  # One at a time, so that idle workers take no core.
            run = runners.pop(label)
            run()  # Starts the workers and warms the cache.
            rates.update(race({label: run}, min(self.options.repeats, 2)))
        return rates

    def sort(self):
        scratch = self.root / "sorted"
        runners = {"tracestore": lambda: len(ts.sort_dataset(self.raw, scratch))}
        return race(runners, 2, lambda label: shutil.rmtree(scratch, ignore_errors=True))

    def draws(self):
        sweeps = {label: (b["theta"][:, 0] for b in each) for label, each in self.ours().items()}
        for label, peer in self.peers.items():
            sweeps[label] = (self.tensors(pieces)[0][0][:, 0] for pieces in peer.batches())
        return {label: harness.independent_draws(each) for label, each in sweeps.items()}

    def sizes(self):
        ours = {"tracestore": self.sorted, "tracestore, unsorted": self.raw}
        sizes = {label: size_of(path) / self.count for label, path in ours.items()}
        return sizes | {
            label: size_of(peer.path) / peer.count for label, peer in self.peers.items()
        }

    def add_pyprob(self, results):
        count, ordered = self.options.pyprob_traces, self.root / "pyprob"
        raw = self.options.data / f"{self.name}-{count}-pyprob"
        if not raw.exists():
            with_pyprob.generate(self.name, raw, count)
        results["sort"] |= race({"pyprob": partial(with_pyprob.sort, raw, ordered)}, 1)
        results["warm"] |= race({"pyprob": with_pyprob.reader(ordered, self.keys)}, 2)
        show(" reading", {"pyprob": results["warm"]["pyprob"]})
        shelves = ordered.glob("pyprob_traces_*")
        results["bytes"]["pyprob"] = sum(each.stat().st_size for each in shelves) / count
        with_pyprob.close_files()


def speed(run):
    run()
    start = time.process_time()
    return run() / (time.process_time() - start)


def consume(batches, tensors):
    count = 0
    for pieces in batches:
        tensors(pieces)
        count += len(pieces[0].structures)
    return count


class InWorkers(torch.utils.data.IterableDataset):
    """Large arrays cross in shared memory, and small ones by pipe: the quicker for each."""

    def __init__(self, peer):
        self.peer = peer

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        for [piece] in self.peer.batches(worker.id, worker.num_workers):
            arrays = [torch.from_numpy(a) if a.nbytes > 1 << 18 else a for a in piece.observations]
            yield piece._replace(observations=arrays)


def in_workers(peer, tensors):
    """A function that reads an epoch through two workers."""
    options = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": "fork"}
    loader = DataLoader(InWorkers(peer), None, collate_fn=lambda piece: piece, **options)

    def arrive(piece):
        return [piece._replace(observations=list(map(np.asarray, piece.observations)))]

    return lambda: consume(map(arrive, loader), tensors)


if __name__ == "__main__":
    main()
