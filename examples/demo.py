"""From a simulator to a posterior, which is then held against the exact one.

The model adds up one, two or four bursts of random size and measures the total with noise. Given a
measurement, how many bursts were there, and how large was the first?

    python examples/demo.py [picture.png]    # The picture needs matplotlib.
"""

import sys
import tempfile

import torch
from torch.distributions import Categorical, MixtureSameFamily, Normal

import tracestore as ts
from tracestore.inference import InferenceNetwork, posterior, train

BURSTS = torch.tensor([1, 2, 4])
MEAN, SPREAD, NOISE = 1.0, 0.5, 0.1
MEASURED = 1.8


def model() -> None:
    branch = ts.sample("branch", Categorical(torch.ones(3)))
    total = sum(ts.sample("burst", Normal(MEAN, SPREAD)) for _ in range(BURSTS[branch]))
    ts.observe("y", Normal(total, NOISE))


def exact(y: float) -> MixtureSameFamily:
    """The posterior of the first burst. Within a branch, everything is Gaussian."""
    variances = BURSTS * SPREAD**2 + NOISE**2
    evidence = Normal(BURSTS * MEAN, variances.sqrt()).log_prob(torch.tensor(y))
    gain = SPREAD**2 / variances
    burst = Normal(MEAN + gain * (y - BURSTS * MEAN), SPREAD * (1 - gain).sqrt())
    return MixtureSameFamily(Categorical(logits=evidence), burst)


def infer():
    with tempfile.TemporaryDirectory() as folder:
        print("Simulating")
        dataset = ts.save_dataset(model, folder, 10_000, seed=0)
        print("Training")
        network = InferenceNetwork(dataset)
        train(network, dataset)
    print(f"Inferring, for y = {MEASURED}")
    return posterior(model, network, {"y": MEASURED}, 2000, seed=0)


def show(result) -> None:
    truth = exact(MEASURED)
    rows = {
        f"P({count} bursts)": (result.expectation(lambda trace, n=n: trace["branch"] == n), share)
        for n, (count, share) in enumerate(zip(BURSTS, truth.mixture_distribution.probs))
    }
    rows["first burst, mean"] = result.mean("burst"), truth.mean
    rows["first burst, std"] = result.std("burst"), truth.stddev
    print(f"\n{result}\n{'':20}inferred   exact")
    for name, (inferred, expected) in rows.items():
        print(f"{name:20}{inferred:8.3f}{expected:8.3f}")


def draw(result, path: str) -> None:
    from matplotlib.figure import Figure

    figure, grid = Figure((6.4, 2.6), dpi=120, layout="constrained"), torch.linspace(-0.8, 2.4, 400)
    axes = figure.subplots()
    bursts = [float(trace["burst"]) for trace in result.traces]
    weights = result.log_weights.softmax(0)
    axes.hist(bursts, 40, weights=weights, density=True, color="#9ecae1", label="tracestore")
    axes.plot(grid, exact(MEASURED).log_prob(grid).exp(), color="#08306b", label="exact")
    axes.plot(grid, Normal(MEAN, SPREAD).log_prob(grid).exp(), ":", color="gray", label="prior")
    axes.set(xlabel=f"the first burst, given y = {MEASURED}", ylabel="density")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path)


if __name__ == "__main__":
    torch.set_num_threads(1)  # The network is too small for more to pay.
    show(result := infer())
    for path in sys.argv[1:]:
        draw(result, path)
