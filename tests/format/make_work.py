"""`main` made `work/` with release d918748. Never run it again.

The folder holds work in progress as a user would have left it: unfinished jobs and rounds, a seed
to extend, a network, a checkpoint and loader states. `expected.json` says how that release went on.
"""

import json
import shutil
import tempfile
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch.distributions import Categorical, Normal
from torchdata.stateful_dataloader import StatefulDataLoader

import tracestore as ts
from tracestore.inference import InferenceNetwork, train


def model(table="", noise=0.3):
    k = ts.sample("k", Categorical(torch.ones(3)))
    total = sum(ts.sample("z", Normal(0.0, 1.0)) for _ in range(int(k) + 1))
    ts.observe("y", Normal(total, noise))
    ts.observe("float", None, np.random.rand())


def many(n):
    ts.observe("y", Normal(ts.sample("z", Normal(torch.zeros(n), 1.0)), 0.3))


class Spawning:
    """That release didn't seed a SeedSequence."""

    def __init__(self):
        self.seeds = np.random.SeedSequence(1)

    def __call__(self):
        noise = np.random.default_rng(self.seeds.spawn(1)[0]).normal(size=2)
        ts.observe("y", None, ts.sample("z", Normal(0.0, 1.0)).item() + noise)


def job(name, root):
    """The model and the options of a job that is left unfinished."""
    network = InferenceNetwork.load(root / "network.pt")
    return {
        "text": (model, {"kwargs": {"table": "https://me:hunter2@db.invalid/t", "noise": 0.1}}),
        "inflated": (model, {"prior_inflation": True, "prune": False}),
        "vectorized": (many, {"vectorize": 3}),
        "spawning": (Spawning(), {}),
        "round": (model, {"proposal": {"z": Normal(1.0, 0.8)}, "tags": {"round": 2}}),
        "network_round": (model, {"proposal": network.proposal({"y": 1.5, "float": 0.5})}),
    }[name]


JOBS = ["text", "inflated", "vectorized", "spawning", "round", "network_round"]
TRAINING = {"num_traces": 4000, "batch_size": 20}
LOADERS = ["dataset", "part", "online", "stream", "endless", "weighted", "stateful"]


def loader(name, root):
    dataset, ranks = ts.OfflineDataset(root / "traces"), {"rank": 1, "world_size": 2}
    if name == "stateful":
        stream = ts.TraceStream(dataset, 12, **ranks)
        return StatefulDataLoader(stream, batch_size=None, num_workers=2)
    if name in ("dataset", "part"):
        part = dataset.split([0.7, 0.3], stable=False)[0]
        return ts.make_loader(part if name == "part" else dataset, 12, **ranks)
    if name == "online":
        online = ts.OnlineDataset(model, 120, kwargs={"table": "events"}, seed=3)
        return ts.make_loader(online, 12, **ranks)
    if name == "weighted":
        sources = [dataset[:150], dataset[150:]]
        return ts.make_loader(ts.TraceStream(sources, 12, weights=[1, 3], **ranks))
    steps = 7 if name == "endless" else None
    return ts.make_loader(ts.TraceStream(dataset, 12, steps_per_epoch=steps, **ranks))


def written_rows():
    theta = np.random.default_rng(0).normal(size=(30, 2))
    return {"theta": theta}, {"x": theta.sum(1)}


def numbers(dataset):
    """For each trace, its id without the digest of its bits, its weight and its values."""
    return [
        [
            trace.id.rpartition("-")[0],
            trace.log_importance_weight,
            {v.address: v.value.tolist() for v in trace.variables if v.kind != "tag"},
        ]
        for trace in dataset
    ]


def indices(batches):
    return [batch.indices.tolist() for batch in batches]


class Stop(Exception):
    pass


def _train_halfway(dataset, checkpoint):
    network, calls = InferenceNetwork(dataset, width=8), iter(range(105))

    def count(*_):
        if next(calls, None) is None:
            raise Stop

    network.register_forward_pre_hook(count)
    with suppress(Stop):
        train(network, dataset, checkpoint=checkpoint, **TRAINING)


def main(root):
    scratch, expected = Path(tempfile.mkdtemp()), {"jobs": {}, "loaders": {}}
    dataset = ts.save_dataset(model, root / "traces", 240, 120, seed=0)
    _train_halfway(dataset, root / "checkpoint.pt")
    network, copied = InferenceNetwork(dataset, width=8), scratch / "checkpoint.pt"
    history = train(
        network, dataset, checkpoint=shutil.copy(root / "checkpoint.pt", copied), **TRAINING
    )
    network.save(root / "network.pt")
    expected["losses"] = [entry.training for entry in history]
    expected["log_probs"] = network.log_prob(ts.collate(dataset[:10])).tolist()

    for name in JOBS:
        function, options = job(name, root)
        ts.save_dataset(function, root / name, 12, 6, seed=1, task=0, num_tasks=2, **options)
        function, options = job(name, root)
        whole = ts.save_dataset(function, scratch / name, 18, 6, seed=1, **options)
        expected["jobs"][name] = numbers(whole)
    ts.sort_dataset(root / "traces", root / "sort", num_files=2, end_file_index=1)
    ts.save_dataset(model, scratch / "raw", 12, seed=1, **job("text", root)[1])
    ts.sort_dataset(scratch / "raw", root / "sorted_text")
    with ts.TraceWriter(root / "written") as writer:
        writer.add_arrays(*written_rows())
    with suppress(Stop), ts.TraceWriter(root / "interrupted") as writer:
        writer.add_arrays(*({k: v[:20] for k, v in part.items()} for part in written_rows()))
        raise Stop

    for name in LOADERS:
        first, resumed = loader(name, root), loader(name, root)
        list(first)
        list(islice(first, 3))
        state = json.loads(json.dumps(first.state_dict()))
        resumed.load_state_dict(first.state_dict())
        expected["loaders"][name] = {"state": state, "rest": indices(resumed)}
    (root / "expected.json").write_text(json.dumps(expected, separators=(",", ":")) + "\n")
    shutil.rmtree(scratch)
