"""Simulate, sort, batch and train, then hold the learned posterior against the exact one.

The model adds up one, two or four bursts of random size and measures the total with noise. Given a
measurement, how many bursts were there, and how large was the first?
"""

import tempfile
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Normal
from torch.utils.data import DataLoader

import tracestore as ts

BURSTS = torch.tensor([1, 2, 4])
MEAN, SPREAD, NOISE = 1.0, 0.5, 0.3
TRACES, EPOCHS = 16_000, 8


def model() -> None:
    branch = ts.sample("branch", Categorical(torch.ones(3)))
    total = sum(ts.sample("burst", Normal(MEAN, SPREAD)) for _ in range(BURSTS[branch]))
    ts.observe("y", Normal(total, NOISE))


def exact(y: Tensor, branch: Tensor) -> tuple[Categorical, Normal]:
    """p(branch | y) and p(first burst | y, branch). Within a branch, everything is Gaussian."""
    variances = BURSTS * SPREAD**2 + NOISE**2
    evidence = Normal(BURSTS * MEAN, variances.sqrt()).log_prob(y[:, None])
    gain = SPREAD**2 / variances[branch]
    burst = Normal(MEAN + gain * (y - BURSTS[branch] * MEAN), SPREAD * (1 - gain).sqrt())
    return Categorical(logits=evidence), burst


class Posterior(nn.Module):
    """The same two distributions, learned from traces alone."""

    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Linear(1, 32), nn.SiLU(), nn.Linear(32, 32), nn.SiLU())
        self.branch = nn.Linear(32, 3)
        self.burst = nn.Linear(32, 3 * 2)  # A mean and a log scale for each branch.

    def forward(self, y: Tensor, branch: Tensor) -> tuple[Categorical, Normal]:
        hidden = self.body(y[:, None])
        loc, log_scale = self.burst(hidden).view(-1, 3, 2)[torch.arange(len(y)), branch].unbind(1)
        return Categorical(logits=self.branch(hidden)), Normal(loc, log_scale.exp())


def train(dataset: ts.OfflineDataset) -> Posterior:
    sampler = ts.TraceBatchSampler(dataset, batch_size=256, seed=0, mix=16)
    loader = DataLoader(dataset, batch_sampler=sampler, collate_fn=ts.collate)
    network = Posterior()
    optimizer = torch.optim.Adam(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, EPOCHS * len(loader))

    for epoch in range(1, EPOCHS + 1):
        total = 0.0
        for batch in loader:
            branch, burst = network(batch["y"], batch["branch"])
            loss = -(branch.log_prob(batch["branch"]) + burst.log_prob(batch["burst"])).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            total += loss.item() * len(batch)
        print(f"  epoch {epoch:2}  loss {total / len(dataset):.3f}")
    return network


@torch.no_grad()
def compare(network: Posterior) -> None:
    y = torch.tensor([0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 4.0, 5.0])
    likeliest = exact(y, torch.tensor(0))[0].mode
    posteriors = network(y, likeliest), exact(y, likeliest)

    print("\n        P(1, 2, 4 bursts | y)               first burst | y, likeliest count")
    print("   y    learned           exact             learned         exact")
    for row in range(len(y)):
        cells = ["  ".join(f"{p:.2f}" for p in branch.probs[row]) for branch, _ in posteriors]
        cells += [f"{burst.mean[row]:.2f} +- {burst.stddev[row]:.2f}" for _, burst in posteriors]
        print(f"{y[row]:4.1f}", *cells, sep="    ")


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)  # The network is too small for more to pay.
    with tempfile.TemporaryDirectory() as folder:
        print(f"Simulating {TRACES:,} traces")
        ts.save_dataset(model, Path(folder, "raw"), TRACES, num_traces_per_file=4_000, seed=0)
        print("Sorting them by structure")
        with ts.sort_dataset(Path(folder, "raw"), Path(folder, "sorted")) as dataset:
            print("Training")
            network = train(dataset)
    compare(network)


if __name__ == "__main__":
    main()
