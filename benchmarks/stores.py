"""tracestore beside the other stores: reading, streaming, sorting and size."""

import shutil
from functools import partial

import torch
from torch.utils.data import DataLoader

import tracestore as ts
from benchmarks import harness, peers, with_pyprob
from benchmarks.harness import BATCH_SIZE, OBSERVATIONS, race, show, size_of, touch

#: Slow stores read only so many of an epoch's batches in each turn.
SLOW_BATCHES = 40


def main():
    options = harness.arguments(__doc__, traces=20_000, pyprob_traces=1000)
    results = {}
    for name in options.workloads:
        print(f"\n{name}")
        results[name] = Comparison(name, options).run()
    packages = ("pyprob", "pyarrow", "pylance", "lmdb", "litdata", "webdataset")
    harness.save(options, "stores", results, packages)


class Comparison:
    def __init__(self, name, options):
        self.name, self.options, self.keys = name, options, OBSERVATIONS[name]
        self.scratch = options.data / "scratch"
        self.raw = harness.generated(options.data, name, options.traces)
        self.sorted = harness.sorted_copy(options.data, name, options.traces)
        self.dataset = ts.OfflineDataset(self.sorted)
        table = peers.table_of(self.dataset, self.keys)
        self.peers = {
            label: peer(options.data / f"{name}-{options.traces}-{label}", table)
            for label, peer in peers.PEERS.items()
        }
        self.lists = list(ts.TraceBatchSampler(self.dataset, BATCH_SIZE, mix=1))
        self.pyprob_raw = options.data / f"{name}-{options.pyprob_traces}-pyprob"
        self.pyprob_sorted = self.pyprob_raw.with_name(self.pyprob_raw.name + "-sorted")

    def run(self):
        self.check_tensors()
        results = {}
        for step in (self.sort, self.warm, self.cold, self.two_workers, self.stream):
            results[step.__name__] = step()
            show(f" {step.__name__}, traces a second", results[step.__name__])
        results["bytes"] = self.sizes()
        print(" bytes a trace", {label: round(size) for label, size in results["bytes"].items()})
        with_pyprob.close_files()
        return results

    def check_tensors(self):
        """Every store must deliver the very tensors that tracestore does."""
        for label, peer in self.peers.items():
            indices = self.lists[0] if peer.random_access else list(range(BATCH_SIZE))
            pieces = peer.fetch(indices) if peer.random_access else next(iter(peer.batches()))
            subs = self.dataset.__getitems__(indices).sub_batches
            for tensors in (peers.tensors, peers.split_tensors):
                for sub, theirs in zip(subs, tensors(pieces), strict=True):
                    ours = [sub.latents(), *(sub[key] for key in self.keys)]
                    assert all(map(torch.equal, ours, theirs)), label

    def sort(self):
        if not self.pyprob_raw.exists():
            with_pyprob.generate(self.name, self.pyprob_raw, self.options.pyprob_traces)
        ours = {"tracestore": lambda: len(ts.sort_dataset(self.raw, self.scratch))}
        shutil.rmtree(self.pyprob_sorted, ignore_errors=True)
        theirs = {"pyprob": partial(with_pyprob.sort, self.pyprob_raw, self.pyprob_sorted)}
        return {**race(ours, self.options.repeats, self.clear), **race(theirs, 1)}

    def warm(self):
        """Each timed turn follows an untimed one, so that no store finds the caches cold."""
        runners = self.readers()
        aligned = [list(self.aligned(indices[0])) for indices in self.lists]
        runners["Arrow, aligned batches"] = partial(read, self.peers["Arrow"], aligned)
        runners["Arrow, split like ours"] = lambda: consume(
            map(self.peers["Arrow"].fetch, self.lists), peers.split_tensors
        )
        runners["tracestore, mix=8"] = self.epoch(mix=8)
        runners["tracestore, packed()"] = partial(packed, self.dataset, self.keys)
        rates = race(runners, 3 * self.options.repeats, lambda label: runners[label]())
        slow = {"pyprob": with_pyprob.reader(self.pyprob_sorted, self.keys)}
        return {**rates, **race(slow, 3)}

    def cold(self):
        def evict(label):
            peer = self.peers.get(label)
            (peer or self.dataset).close()
            harness.evict(peer.path if peer else self.sorted)

        runners = self.readers()
        del runners["copy"]
        return race(runners, 3, evict)

    def two_workers(self):
        loader = ts.make_loader(self.dataset, BATCH_SIZE, mix=1, num_workers=2)
        runners = {"tracestore": partial(touch, loader, self.keys)}
        for label, peer in self.peers.items():
            if label != "copy":
                peer.close()
                runners[label] = partial(consume, in_workers(peer, self.some(label)))
        rates = {}
        for label in list(runners):  # One at a time, so that idle workers take no core.
            run = runners.pop(label)
            run()  # Starts the workers and warms the cache.
            rates.update(race({label: run}, 3))
        return rates

    def stream(self):
        runners = {
            "tracestore": partial(touch, ts.TraceStream(self.sorted, BATCH_SIZE, mix=1), self.keys),
            "tracestore, mix=4": partial(
                touch, ts.TraceStream(self.sorted, BATCH_SIZE, mix=4), self.keys
            ),
            "tracestore, unsorted": partial(
                touch, ts.TraceStream(self.raw, BATCH_SIZE, mix=1), self.keys
            ),
            "webdataset": self.readers()["webdataset"],
        }
        return race(runners, self.options.repeats, lambda label: runners[label]())

    def sizes(self):
        paths = {label: peer.path for label, peer in self.peers.items() if peer.path}
        paths = {"tracestore": self.sorted, "tracestore, unsorted": self.raw, **paths}
        sizes = {label: size_of(path) / self.options.traces for label, path in paths.items()}
        shelves = self.pyprob_sorted.glob("pyprob_traces_*")
        sizes["pyprob"] = sum(each.stat().st_size for each in shelves) / self.options.pyprob_traces
        return sizes

    def readers(self):
        runners = {"tracestore": self.epoch(mix=1)}
        for label, peer in self.peers.items():
            runners[label] = partial(read, peer, self.some(label))
        return runners

    def epoch(self, mix):
        """Through the public loader, sampler included. Epoch 0 has the peers' index lists."""
        loader = ts.make_loader(self.dataset, BATCH_SIZE, mix=mix)

        def run():
            loader.set_epoch(0)
            return touch(loader, self.keys)

        return run

    def some(self, label):
        return self.lists if label in ("copy", "Arrow") else self.lists[:SLOW_BATCHES]

    def aligned(self, index):
        start = index - index % BATCH_SIZE
        return range(start, min(start + BATCH_SIZE, len(self.dataset)))

    def clear(self, label):
        shutil.rmtree(self.scratch, ignore_errors=True)


def packed(dataset, keys):
    for batch in ts.make_loader(dataset, BATCH_SIZE, mix=1):
        batch.packed()
        for key in keys:
            batch[key]
    return len(dataset)


def read(peer, lists):
    if peer.random_access:
        return consume(map(peer.fetch, lists))
    return consume(pieces for pieces, _ in zip(peer.batches(), lists))


def consume(batches, tensors=peers.tensors):
    count = 0
    for pieces in batches:
        tensors(pieces)
        count += sum(len(piece.structures) for piece in pieces)
    return count


class Fetched(torch.utils.data.Dataset):
    def __init__(self, peer):
        self.peer = peer

    def __getitem__(self, indices):
        return self.peer.fetch(indices)


class Streamed(torch.utils.data.IterableDataset):
    """Both sequential peers split their shards among the workers by themselves."""

    def __init__(self, peer, batches):
        self.peer, self.batches = peer, batches

    def __iter__(self):
        return (pieces for pieces, _ in zip(self.peer.batches(), range(self.batches // 2)))


class Crossing:
    """Large arrays cross in shared memory, and small ones by pipe: the quicker for each."""

    def __init__(self, source, **options):
        self.loader = DataLoader(
            source,
            batch_size=None,
            collate_fn=self.send,
            num_workers=2,
            persistent_workers=True,
            **options,
        )

    @staticmethod
    def send(pieces):
        return [
            piece._replace(
                observations=[
                    torch.from_numpy(a) if a.nbytes > 1 << 18 else a for a in piece.observations
                ]
            )
            for piece in pieces
        ]

    def __iter__(self):
        for pieces in self.loader:
            yield [
                piece._replace(
                    observations=[
                        a.numpy() if torch.is_tensor(a) else a for a in piece.observations
                    ]
                )
                for piece in pieces
            ]


def in_workers(peer, lists):
    if not peer.random_access:
        return Crossing(Streamed(peer, len(lists)))
    # Lance's runtime doesn't survive a fork.
    context = "spawn" if isinstance(peer, peers.Lance) else "fork"
    return Crossing(Fetched(peer), sampler=lists, multiprocessing_context=context)


if __name__ == "__main__":
    main()
