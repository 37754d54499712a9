"""Made the committed sample in network_2/: python -m tests.format.make_network_2 DESTINATION

It holds a network and a checkpoint of version 2, with every kind of encoder and of sharing. Like
the other samples, it is never made again.
"""

import json
import sys
from pathlib import Path

import torch
import torch.distributions as td

import tracestore as ts
from tests.format.make_network import PRIORS
from tracestore.inference import InferenceNetwork, train


def model():
    x = sum(ts.sample(name, prior).sum().float() for name, prior in PRIORS.items())
    x += ts.sample("bare", None, value=torch.rand(2)).sum()
    state = ts.sample("angle", td.VonMises(3.0, 1.0))
    for step in range(10):
        state = ts.sample("state", td.Normal(0.5 * state, 1.0))
        ts.observe(f"step_{9 - step}", td.Normal(state, 0.3))
    ts.observe("rows", td.Normal(ts.sample("effects", td.Normal(torch.zeros(12, 3), 1.0)), 0.3))
    for name, shape in {"vector": [2], "image": [4, 4], "own": []}.items():
        ts.observe(name, td.Normal(x.expand(shape), 1.0))


def encoders():
    return {"own": torch.nn.Linear(1, 2), "image": "image", "rows": "set"}


def run(dataset, checkpoint, num_traces):
    torch.manual_seed(0)
    network = InferenceNetwork(dataset, width=4, encoders=encoders())
    train(network, dataset, num_traces=num_traces, batch_size=20, checkpoint=checkpoint)
    return network


def scores(network, dataset):
    return network.log_prob(ts.collate(dataset[:5])).detach()


def main(destination):
    dataset = ts.save_dataset(model, destination / "traces", 60, seed=0)
    run(dataset, destination / "checkpoint.pt", 400).save(destination / "network.pt")
    expected = {"saved": run(dataset, None, 400), "resumed": run(dataset, None, 600)}
    expected = {name: scores(network, dataset).tolist() for name, network in expected.items()}
    (destination / "log_probs.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
