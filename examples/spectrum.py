"""A spectrum with an unknown number of peaks, from the simulator to a table and a figure.

    python examples/spectrum.py [FOLDER]

Runs differ in how many choices they make, so one posterior holds both the number of peaks and their
parameters. The answer is checked against sums over a grid, which use no part of tracestore.
"""

import math
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from torch.distributions import Beta, Categorical, Normal

import tracestore as ts
from tracestore.inference import InferenceNetwork, calibration, posterior, train

MOST, WIDTH, NOISE = 3, 0.05, 0.3
HEIGHT = Normal(1.0, 0.25)
CHANNELS = torch.linspace(0, 1, 48)


def line(position):
    return (-0.5 * ((CHANNELS - position[..., None]) / WIDTH) ** 2).exp()


def spectrum(n):
    """Up to three peaks at uniform positions. They are drawn from left to right, so that "the
    second peak" means the same in every run."""
    peaks = ts.sample("peaks", Categorical(torch.ones(n, MOST + 1)))
    position, signal = torch.zeros(n), torch.zeros(n, len(CHANNELS))
    for number in range(MOST):
        exists, left = peaks > number, (peaks - number).clamp(min=1).float()
        position = position + (1 - position) * ts.sample("gap", Beta(1.0, left), where=exists)
        ts.tag("position", position, where=exists)
        height = ts.sample("height", HEIGHT.expand([n]), where=exists)
        signal = signal + (exists * height)[:, None] * line(position)
    ts.observe("y", Normal(signal, NOISE))


def measurement():
    """Three peaks, two of which are so close that they may be one."""
    noise = NOISE * torch.randn(len(CHANNELS), generator=torch.Generator().manual_seed(0))
    return torch.tensor([1.0, 0.75, 0.7]) @ line(torch.tensor([0.25, 0.64, 0.7])) + noise


def on_a_grid(y, points=120):
    """Returns the probability of each number of peaks, and the mean position of the first peak.

    Given the positions the model is linear and Gaussian, so the heights are integrated exactly.
    """
    grid = (torch.arange(points).double() + 0.5) / points
    shapes, y, variance = line(grid) / NOISE, y.double() / NOISE, HEIGHT.variance.item()
    overlaps, matches = shapes @ shapes.T, shapes @ y
    evidence, first = [torch.zeros(()).double()], []
    for count in range(1, MOST + 1):
        at = torch.cartesian_prod(*[torch.arange(points)] * count).view(-1, count)
        at = at[(at.diff() >= 0).all(1)]
        orders = math.factorial(count) / (at[:, :, None] == at[:, None]).tril().sum(2).prod(1)
        precision = overlaps[at[:, :, None], at[:, None]] + torch.eye(count) / variance
        pull = matches[at] + HEIGHT.mean / variance
        fit = (pull * torch.linalg.solve(precision, pull)).sum(
            1
        ) - count * HEIGHT.mean**2 / variance
        logs = (fit - (precision * variance).logdet()) / 2 + (orders / points**count).log()
        evidence.append(logs.logsumexp(0))
        first.append(logs.softmax(0) @ grid[at[:, 0]])
    shares = torch.stack(evidence).softmax(0)
    return shares, shares[1:] @ torch.stack(first) / shares[1:].sum()


def draw_fit(y, result):
    figure, axes = plt.subplots(figsize=(6, 2.6), layout="constrained")
    low, high = result.predictive(2000)["y"].quantile(torch.tensor([0.05, 0.95]), 0)
    axes.fill_between(CHANNELS, low, high, color="#c9dcee", lw=0, label="90% of predicted spectra")
    axes.plot(CHANNELS, y, "k.", label="measured")
    axes.set(xlabel="position", ylabel="intensity")
    figure.legend(frameon=False, ncols=2, loc="outside upper center")
    return figure


def analyse(folder, simulations=100_000, num_traces=400_000, tested=500):
    dataset = ts.save_dataset(spectrum, folder / "traces", simulations, seed=0, vectorize=2000)
    network = InferenceNetwork(dataset)
    train(network, dataset, num_traces=num_traces)

    fresh = ts.OnlineDataset(spectrum, tested, seed=1, vectorize=tested)
    print(calibration(network, fresh, model=spectrum, vectorize=100, seed=0), end="\n\n")

    y = measurement()
    result = posterior(spectrum, network, {"y": y}, 10_000, vectorize=10_000, seed=0)
    print(result.summary(["peaks", "position", "height"]), end="\n\n")
    result.plot(["peaks", "position"]).savefig(folder / "posterior.png", dpi=110)
    draw_fit(y, result).savefig(folder / "fit.png", dpi=110)

    counts, weights = result.values("peaks")
    ours, exact = (counts.bincount(weights, MOST + 1), result.mean("position")), on_a_grid(y)
    for method, (shares, first) in ("tracestore", ours), ("on a grid", exact):
        shown = ", ".join(f"{share:.3f}" for share in shares)
        print(f"{method:>10}: P(0 to {MOST} peaks) = {shown}; the first is at {first:.4f}")
    return ours, exact


if __name__ == "__main__":
    analyse(Path(sys.argv[1] if len(sys.argv) > 1 else "spectrum"))
