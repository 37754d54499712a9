"""The models of the unfinished jobs in seeds/, which release 801e6dc wrote. Never regenerate them.

Each job is task 0 of 2 of `save_dataset(model, path, 8, 4, seed=1)`.
"""

import dataclasses
import random

import numpy as np
import scipy.stats
import torch

import tracestore as ts

SHARED = np.random.default_rng(0)


@dataclasses.dataclass(slots=True)
class Slotted:
    rng: np.random.Generator

    def __call__(self):
        ts.observe("u", None, self.rng.random(2))


class Private:
    """That release seeded all of its generators but the first, which it never uses."""

    def __init__(self):
        self.unused, self.frozen = Slotted(np.random.default_rng(0)), scipy.stats.norm()
        self.own = [random.Random(), {"old": np.random.RandomState()}, torch.Generator()]

    def __call__(self):
        python, held, generator = self.own
        ts.sample("x", torch.distributions.Uniform(0.0, 1.0))
        ts.observe("torch", None, torch.rand(2, generator=generator))
        ts.observe("own", None, np.array([python.random(), held["old"].rand(), SHARED.random()]))
        ts.observe("global", None, np.array([random.random(), self.frozen.rvs()]))


MODELS = {"private": Private, "slotted": lambda: Slotted(np.random.default_rng(0))}
