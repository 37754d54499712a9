"""Whole training steps, loading included, in CPU time on one core.

    python -m benchmarks.training

It compares `train` with a head for each address, finds the share of a step that goes to loading,
and shows how a step's cost depends on the number of addresses.
"""

from itertools import islice
from time import process_time

import torch
from torch.distributions import Normal

import tracestore as ts
from benchmarks import harness
from benchmarks.baseline import HeadPerAddress
from tracestore.inference import InferenceNetwork, train

WIDTH = 32
LENGTH = 24


def endless(dataset):
    loader = ts.make_loader(dataset, harness.BATCH_SIZE)
    while True:
        yield from loader


def ours(dataset, steps):
    """A turn is a whole call of `train`, so it also pays for making its loader and optimizer."""
    network = InferenceNetwork(dataset, width=WIDTH)
    count = steps * harness.BATCH_SIZE

    def turn():
        return train(network, dataset, num_traces=count, batch_size=harness.BATCH_SIZE)[
            -1
        ].num_traces

    return turn


def baseline(dataset, steps):
    network, batches = HeadPerAddress(dataset, WIDTH), endless(dataset)
    optimizer = torch.optim.Adam(network.parameters(), 0.005, fused=True)

    def turn():
        count = 0
        for batch in islice(batches, steps):
            optimizer.zero_grad()
            network(batch).backward()
            optimizer.step()
            count += len(batch)
        return count

    return turn


def loading_share(dataset, steps):
    """Each batch is read and asked for all that the network asks for, between the real steps, so
    that the processor's caches are as cold as they are in training."""
    network, loading, stepping = InferenceNetwork(dataset, width=WIDTH), 0.0, 0.0
    optimizer = torch.optim.Adam(network.parameters(), 0.005, fused=True)
    copies, batches = endless(dataset), endless(dataset)
    for _ in range(steps):
        start, batch = process_time(), next(copies)
        observed = batch.by_family(network.core.addresses, kind="observed")
        made = [(each.rows, each.order, each.address_ids, each.values) for each in observed]
        for group in batch.by_family(network.core.addresses):
            made += group.rows, group.order, group.address_ids, group.values, group.distribution
        made.append(batch.log_importance_weights)
        middle = process_time()
        del made, batch
        optimizer.zero_grad()
        network(next(batches)).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 5.0, foreach=True)
        optimizer.step()
        loading, stepping = loading + middle - start, stepping + process_time() - middle
    return loading / stepping


def scattered(addresses):
    """Traces of one length, whose choices are spread over so many addresses."""
    part = int(torch.randint(addresses // LENGTH, ()))
    total = sum(ts.sample(f"x{part}_{k}", Normal(0.0, 1.0)) for k in range(LENGTH))
    ts.observe("y", Normal(total, 1.0))


def race(turns, repeats):
    rates = {name: [] for name in turns}
    for turn in turns.values():
        turn()
    for _ in range(repeats):
        for name, turn in turns.items():
            start = process_time()
            rates[name].append(turn() / (process_time() - start))
    return {name: harness.spread(each) for name, each in rates.items()}


def main():
    options, results = harness.arguments(__doc__, traces=8000, steps=100), {}
    for name in [each for each in options.workloads if each in ("gauss", "decay", "grammar")]:
        dataset = ts.OfflineDataset(harness.sorted_copy(options.data, name, options.traces))
        turns = {
            "train": ours(dataset, options.steps),
            "a head for each address": baseline(dataset, options.steps // 10),
        }
        results[name] = race(turns, options.repeats)
        harness.show(f"{name}: traces a second", results[name])
        results[name]["loading share"] = share = loading_share(dataset, 2 * options.steps)
        print(f"  loading is {share:.1%} of a step")

    turns = {}
    for addresses in (1008, 24_000):
        path = options.data / f"scattered-{addresses}"
        ts.save_dataset(scattered, path, 6000, args=(addresses,), seed=0, workers=2)
        dataset = ts.sort_dataset(path, f"{path}-sorted", overwrite=True)
        turns[f"{len(dataset.addresses) - 1} addresses"] = ours(dataset, options.steps)
    results["addresses"] = race(turns, options.repeats)
    harness.show(f"Traces of {LENGTH} choices a second", results["addresses"])
    harness.save(options, "training", results, ["zuko"])


if __name__ == "__main__":
    main()
