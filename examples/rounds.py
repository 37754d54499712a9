"""Sequential inference: simulate again near the posterior of the first round.

The prior is wide, so few of its runs resemble what was observed, and a network learns little about
that region. Two rounds are compared with one round of as many simulations in all. The better
network gives the larger effective sample size, and so the more accurate posterior.
"""

import tempfile
from pathlib import Path

import torch
from torch.distributions import Normal

import tracestore as ts
from tracestore.inference import InferenceNetwork, posterior, train

SIMULATIONS, TRAINING = 2000, 60_000


def response(a, b):
    return torch.stack([a + b.sin(), b + (2 * a).sin()], -1)


def model(n):
    a = ts.sample("a", Normal(torch.zeros(n), 10.0))
    b = ts.sample("b", Normal(torch.zeros(n), 10.0))
    ts.observe("x", Normal(response(a, b), 0.05))


OBSERVED = {"x": response(torch.tensor(6.0), torch.tensor(-9.5))}


def trained(dataset, num_traces):
    network = InferenceNetwork(dataset)
    train(network, dataset, num_traces=num_traces)
    return network


def one_round(folder):
    dataset = ts.save_dataset(model, folder, SIMULATIONS, vectorize=500, seed=0)
    return trained(dataset, TRAINING)


def two_rounds(folder):
    options = {"num_traces": SIMULATIONS // 2, "vectorize": 500}
    first = ts.save_dataset(model, folder, seed=0, tags={"round": 1}, **options)
    proposal = trained(first, TRAINING // 2).proposal(OBSERVED)
    both = ts.save_dataset(model, folder, seed=1, tags={"round": 2}, proposal=proposal, **options)
    return trained(both.filter(where={"round": lambda number: number == 2}), TRAINING // 2)


def main():
    results = []
    with tempfile.TemporaryDirectory() as folder:
        for way in (one_round, two_rounds):
            network = way(Path(folder, way.__name__))
            results.append(posterior(model, network, OBSERVED, 20_000, vectorize=20_000, seed=0))
            print(f"{way.__name__}: {results[-1]}, mean of a {results[-1].mean('a'):.2f}")
    return results


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()
