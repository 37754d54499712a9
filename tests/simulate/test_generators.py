import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import tracestore as ts

MODULE_LEVEL = np.random.default_rng()


def noise():
    return MODULE_LEVEL.random()


def uses_a_helper():
    ts.tag("u", noise())


class Detector:
    def __init__(self):
        self.parts = SimpleNamespace(generators=[np.random.RandomState()])

    def __call__(self):
        ts.tag("u", self.parts.generators[0].randn())


def closure():
    generator = torch.Generator()
    return lambda: ts.tag("u", torch.rand((), generator=generator, dtype=torch.float64))


@pytest.mark.parametrize(
    ("model", "args"),
    [
        (uses_a_helper, ()),
        (lambda: ts.tag("u", MODULE_LEVEL.spawn(1)[0].random()), ()),
        (Detector(), ()),
        (closure(), ()),
        (lambda own: ts.tag("u", own.random()), (random.Random(),)),
    ],
    ids=["global", "spawned", "attribute", "closure", "argument"],
)
def test_a_models_own_generator_is_seeded_for_each_run(tmp_path, model, args):
    one, two = (
        ts.save_dataset(model, tmp_path / str(workers), 40, 5, args=args, seed=0, workers=workers)
        .stack("u")["u"]
        .tolist()
        for workers in (1, 2)
    )
    assert one == two and len(set(two)) == 40
