"""Sequential inference: simulate again near the posterior of the first round.

The prior is wide, so few of its runs resemble what was observed, and a network learns little about
that region. Two rounds are compared with one round of as many simulations in all. The better
network gives the larger effective sample size, and so the more accurate posterior.
"""

import tempfile
import warnings
from pathlib import Path

import torch
from torch.distributions import Normal

import tracestore as ts
from tracestore.inference import InferenceNetwork, posterior, train

SIMULATIONS, TRAINING, RUNS = 2000, 40_000, 5000


def model(n):
    a = ts.sample("a", Normal(torch.zeros(n), 10.0))
    ts.observe("x", Normal(a + 0.9 * a.sin() + 0.3 * (3 * a).sin(), 0.02))


def trained(dataset, num_traces, **options):
    network = InferenceNetwork(dataset, **options)
    train(network, dataset, num_traces=num_traces, batch_size=100)
    return network


def second_round(folder, first_network, observed):
    proposal, tags = first_network.proposal(observed), {"round": 2}
    both = ts.save_dataset(
        model, folder, SIMULATIONS // 2, vectorize=500, seed=1, proposal=proposal, tags=tags
    )
    second = both.filter(where={"round": lambda number: number == 2})
    # The weights would undo the focus. `posterior` corrects for leaving them out.
    return trained(second, TRAINING // 2, weighted=False)


def compare(folder, observations=(6.0, -8.0, 15.0)):
    """For each observation, the effective sample sizes after one round and after two."""
    whole = ts.save_dataset(model, folder / "one", SIMULATIONS, vectorize=500, seed=0)
    one_round, sizes = trained(whole, TRAINING), []
    for x in observations:
        own, observed, tags = folder / f"two-{x}", {"x": x}, {"round": 1}
        first = ts.save_dataset(model, own, SIMULATIONS // 2, vectorize=500, seed=0, tags=tags)
        two_rounds = second_round(own, trained(first, TRAINING // 2), observed)
        results = [  # Refining would hide the difference between the networks.
            posterior(model, network, observed, RUNS, vectorize=RUNS, seed=0, refine=0, check=False)
            for network in (one_round, two_rounds)
        ]
        one, two = (result.ess for result in results)
        print(f"x = {x}: effective sample size {one:.0f} after one round, {two:.0f} after two")
        sizes.append([one, two])
    return sizes


if __name__ == "__main__":
    torch.set_num_threads(1)
    # A sharp proposal gives uneven weights, which the second network doesn't use.
    warnings.filterwarnings("ignore", ".*the weights have an effective sample size")
    with tempfile.TemporaryDirectory() as scratch:
        compare(Path(scratch))
