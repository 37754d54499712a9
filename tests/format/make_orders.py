"""How `v1_orders/` was made, with the release whose default order had version 1. Never rerun it.

For each case it holds a state saved within an epoch, and the batches that every rank got after it.
"""

import json
import sys
from itertools import islice
from pathlib import Path

import torch
from torch.distributions import Categorical, Normal
from torchdata.stateful_dataloader import StatefulDataLoader

import tracestore as ts

#: The kind of loader, its dataset, its options, and the world sizes before and after the state.
CASES = [
    ("sampler", "sorted", {}, 1, 1),
    ("sampler", "unsorted", {"seed": 5}, 2, 2),
    ("sampler", "sorted", {"drop_last": True}, 2, 3),
    ("sampler", "part", {"num_buckets": 3}, 1, 2),
    ("sampler", "unsorted", {"mix": 8}, 1, 1),
    ("stream", "unsorted", {}, 1, 1),
    ("stream", "sorted", {"buffer_size": 48, "interleave": 3, "seed": 2}, 2, 2),
    ("stream", "part", {"mix": 2}, 2, 2),
    ("stream", "unsorted", {"steps_per_epoch": 9, "buffer_size": 64}, 2, 2),
    ("stateful sampler", "sorted", {}, 1, 1),
    ("stateful stream", "unsorted", {}, 1, 1),
]


def model():
    for _ in range(int(ts.sample("k", Categorical(torch.ones(3))))):
        ts.sample("z", Normal(0.0, 1.0))


def loader(root, kind, name, options, rank, world_size):
    dataset = ts.OfflineDataset(root / ("sorted" if name == "sorted" else "unsorted"))
    dataset = dataset.split([0.7, 0.3], stable=False)[0] if name == "part" else dataset
    options = {**options, "rank": rank, "world_size": world_size}
    if kind == "sampler":
        return ts.make_loader(dataset, 12, **options)
    if kind == "stateful sampler":
        sampler = ts.DistributedTraceBatchSampler(dataset, 12, **options)
        return StatefulDataLoader(dataset, batch_sampler=sampler, collate_fn=ts.collate)
    stream = ts.TraceStream(dataset, 12, **options)
    if kind == "stream":
        return ts.make_loader(stream)
    return StatefulDataLoader(stream, batch_size=None, num_workers=2)


def indices(batches):
    return [batch.indices.tolist() for batch in batches]


def main(root):
    ts.save_dataset(model, root / "unsorted", 200, 70, seed=0)
    ts.sort_dataset(root / "unsorted", root / "sorted", num_files=2)
    lines = []
    for *case, before, after in CASES:
        first = loader(root, *case, 0, before)
        list(first)
        list(islice(first, 3))
        state, rest = first.state_dict(), []
        for rank in range(after):
            resumed = loader(root, *case, rank, after)
            resumed.load_state_dict(first.state_dict())
            rest.append(indices(resumed))
        lines.append(json.dumps({"state": state, "rest": rest}, separators=(",", ":")))
    (root / "orders.jsonl").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
