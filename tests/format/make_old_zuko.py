"""`main` made `old_zuko/` with release d918748 and zuko 1.3.1. Never run it again.

Before 1.6, zuko had other names for the buffers of a flow's base distribution. The folder holds a
network with a flow, and the checkpoint of a run with a validation set that was stopped halfway.
"""

import json
import shutil
import tempfile
from contextlib import suppress

import torch
from torch.distributions import Normal

import tracestore as ts
from tracestore.inference import InferenceNetwork, train


def model():
    ts.observe("y", Normal(ts.sample("z", Normal(torch.zeros(2), 1.0)).sum(), 0.3))


def run(dataset, checkpoint, steps=None):
    """Trains a new network, and raises StopIteration if that takes more than `steps` batches."""
    network, training = InferenceNetwork(dataset[:80], width=2), dataset[:80]
    if steps is not None:
        calls = iter([None] * steps)
        network.register_forward_pre_hook(lambda *_: next(calls))
    options = {"num_traces": 600, "batch_size": 20, "checkpoint": checkpoint}
    return network, train(network, training, validation=dataset[80:], **options)


def main(root):
    dataset = ts.save_dataset(model, root / "traces", 100, seed=0)
    with suppress(StopIteration):
        run(dataset, root / "checkpoint.pt", steps=15)
    with tempfile.TemporaryDirectory() as scratch:
        network, history = run(dataset, shutil.copy(root / "checkpoint.pt", scratch))
    network.save(root / "network.pt")
    expected = {
        "losses": [[entry.num_traces, entry.training, entry.validation] for entry in history],
        "log_probs": network.log_prob(ts.collate(dataset[:10])).tolist(),
    }
    (root / "expected.json").write_text(json.dumps(expected) + "\n")
