"""Made the committed sample in network/: python -m tests.format.make_network DESTINATION

The network has every kind of head and encoder. Like the other samples, it is never made again.
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributions as td

import tracestore as ts
from tracestore.inference import InferenceNetwork, train

PRIORS = {
    "real": td.Normal(1.0, 2.0),
    "bounded": td.Uniform(-1.0, 3.0),
    "positive": td.Gamma(torch.tensor(2.0, dtype=torch.float64), 3.0),
    "share": td.Beta(2.0, 5.0),
    "logarithmic": td.LogNormal(0.0, 1.0),
    "simplex": td.Dirichlet(torch.tensor([1.0, 2.0, 3.0])),
    "correlated": td.MultivariateNormal(torch.zeros(2), 0.5 + torch.eye(2)),
    "wide": td.Normal(torch.zeros(33), 1.0),
    "binary": td.Bernoulli(0.3),
    "count": td.Poisson(4.0),
    "left out": td.Normal(0.0, 1.0),
}


def model():
    x = sum(ts.sample(name, prior).sum().float() for name, prior in PRIORS.items())
    x += ts.sample("bare", None, value=torch.rand(2)).sum()
    x += ts.sample("whole", None, value=torch.randint(5, ()))
    length = 1 + int(ts.sample("length", td.Categorical(torch.ones(3))))
    x += sum(ts.sample("repeated", td.Normal(0.0, 1.0)) for _ in range(length))
    for name, shape in {"vector": [2], "image": [17, 17], "ragged": [length], "own": []}.items():
        ts.observe(name, td.Normal(x.expand(shape), 1.0))


def main(destination):
    with tempfile.TemporaryDirectory() as raw:
        dataset = ts.save_dataset(model, raw, 200, seed=0)
        infer = [*list(PRIORS)[:-1], "bare", "whole", "length", "repeated"]
        encoders = {"own": torch.nn.Linear(1, 2)}
        network = InferenceNetwork(dataset, width=4, encoders=encoders, infer=infer)
        train(network, dataset, num_traces=2000, batch_size=50, learning_rate=0.03)
    network.save(destination / "network.pt")
    traces = ts.save_dataset(model, destination / "traces", 5, seed=1).__getitems__(range(5))
    (destination / "log_probs.json").write_text(
        json.dumps(network.log_prob(traces).tolist()) + "\n"
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
