"""Sequential inference: simulate again near the posterior of the first round.

The simulator has no likelihood, so the result is only as good as the network. Its prior is wide,
and few of its runs resemble what was observed. Two rounds are compared with one round of as many
simulations in all.
"""

import tempfile
from pathlib import Path

import torch
from torch.distributions import Normal, Uniform

import tracestore as ts
from tracestore.inference import InferenceNetwork, posterior, train

SIMULATIONS, NOISE = 1000, 0.02
TRUTH = 1.3


def response(theta):
    return torch.stack([theta / 10, torch.sin(12 * theta)], -1)


def model(n):
    theta = ts.sample("theta", Uniform(-10.0, 10.0).expand([n]))
    ts.observe("x", None, response(theta) + NOISE * torch.randn(n, 2))


OBSERVED = {"x": response(torch.tensor(TRUTH))}


def trained(dataset):
    network = InferenceNetwork(dataset)
    train(network, dataset, num_traces=60_000)
    return network


def one_round(folder):
    return trained(ts.save_dataset(model, folder, SIMULATIONS, vectorize=250, seed=0))


def two_rounds(folder):
    options = {"num_traces": SIMULATIONS // 2, "vectorize": 250}
    first = ts.save_dataset(model, folder, seed=0, tags={"round": 1}, **options)
    draws = posterior(model, trained(first), OBSERVED, 1000, vectorize=1000, seed=0).resample(1000)
    # A uniform proposal that covers the posterior gives equal weights, so every trace counts fully.
    low, high = draws["theta"].quantile(torch.tensor([0.02, 0.98]))
    proposal = {"theta": Uniform(low - (high - low) / 2, high + (high - low) / 2)}
    both = ts.save_dataset(model, folder, seed=1, proposal=proposal, tags={"round": 2}, **options)
    return trained(both.filter(where={"round": lambda number: number == 2}))


def error(network):
    """The largest distance between the network's distribution function and the exact one."""
    grid = torch.linspace(-10, 10, 100_001)
    exact = Normal(response(grid), NOISE).log_prob(OBSERVED["x"]).sum(1).softmax(0).cumsum(0)
    draws = posterior(model, network, OBSERVED, 5000, vectorize=5000, seed=0).resample(5000)[
        "theta"
    ]
    return float((torch.searchsorted(draws.sort().values, grid) / len(draws) - exact).abs().max())


def main():
    with tempfile.TemporaryDirectory() as folder:
        for way in (one_round, two_rounds):
            print(f"{way.__name__}: error {error(way(Path(folder, way.__name__))):.3f}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()
