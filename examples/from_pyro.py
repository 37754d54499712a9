"""Stores runs of an unchanged Pyro model, trains a guide on them and infers with it.

python examples/from_pyro.py FOLDER
"""

import sys

import pyro
import pyro.distributions as dist
import torch

import tracestore as ts
from tracestore.interop.pyro import OfflineCSIS


def model(observations):
    mean = pyro.sample("mean", dist.Normal(0.0, 2.0))
    with pyro.plate("data", 4):
        pyro.sample("y", dist.Normal(mean, 1.0), obs=observations["y"])


def guide(observations):
    slope = pyro.param("slope", torch.tensor(0.0))
    scale = pyro.param("log_scale", torch.tensor(0.5)).exp()
    pyro.sample("mean", dist.Normal(slope * observations["y"].mean(), scale))


def main(folder):
    pyro.set_rng_seed(0)
    observations = {"y": torch.tensor([1.2, 2.4, 1.9, 2.5])}

    # The data only marks "y" as observed: every stored run draws its own.
    dataset = ts.save_dataset(model, folder, 300, args=(observations,), seed=0)

    optimizer = pyro.optim.Adam({"lr": 0.1})
    csis = OfflineCSIS(model, guide, optimizer, dataset, num_inference_samples=100)
    for _ in range(50):
        csis.step()

    posterior = pyro.infer.EmpiricalMarginal(csis.run(observations=observations), "mean")
    exact = observations["y"].sum() / (4 + 1 / 2.0**2)
    print(f"posterior mean {posterior.mean:.2f}, exact {exact:.2f}")


if __name__ == "__main__":
    main(sys.argv[1])
