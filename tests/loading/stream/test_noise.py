"""Noise that is added while loading never repeats, and resumes exactly."""

import ctypes
import itertools
import os
import random
import traceback
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import tracestore as ts

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


class Noise:
    """Draws from the global generators, from its own, and from one that it makes when called."""

    def __init__(self):
        self.numpy, self.torch = np.random.default_rng(0), torch.Generator().manual_seed(0)
        self.python, self.legacy, self.late = random.Random(0), np.random.RandomState(0), None

    def __call__(self, *_):
        self.late = self.late or np.random.default_rng(0)
        draws = [each.random() for each in (random, np.random, self.numpy, self.python)]
        draws += [self.legacy.rand(), self.late.random()]
        draws += [torch.rand((), dtype=torch.float64, generator=g) for g in (None, self.torch)]
        return torch.tensor(draws, dtype=torch.float64)


def noisy(path, draw, **options):
    stream = ts.TraceStream(ts.OfflineDataset(path)[:48], 4, **options)
    return stream.map(lambda trace: trace.with_values({"total": draw()}))


def values(batches):
    return [
        n for b in batches for t in b.traces for n in torch.as_tensor(t["total"]).ravel().tolist()
    ]


def test_noise_differs_by_rank_epoch_and_step_and_not_by_workers(raw_path):
    def run(rank, load=ts.make_loader, **options):
        torch.manual_seed(0)
        loader = load(noisy(raw_path, Noise(), rank=rank, world_size=2), None, **options)
        return values(loader) + values(loader)

    first, second = run(0), run(1)
    assert len(set(first + second)) == 2 * 48 * 8
    assert run(1, num_workers=2) == run(1, DataLoader, num_workers=3) == second


def test_noise_resumes_exactly_and_leaves_the_callers_generators_alone(raw_path):
    def states():
        own = noise.numpy.bit_generator.state, noise.python.getstate()
        return (
            own,
            random.getstate(),
            np.random.get_state()[1].tolist(),
            torch.get_rng_state().tolist(),
        )

    first, second = noisy(raw_path, noise := Noise()), noisy(raw_path, Noise())
    before, batches = states(), iter(first)
    list(islice(batches, 5))
    second.load_state_dict(first.state_dict())
    assert values(second) == values(batches) and states() == before


def sobol():
    engine = torch.quasirandom.SobolEngine(1, scramble=True, seed=0)
    return lambda: engine.draw(1)


def native():
    return lambda: ctypes.CDLL(None).rand() / 2**31


@pytest.mark.parametrize("make", [sobol, native])
def test_draws_that_workers_or_ranks_would_repeat_are_refused(raw_path, make):
    assert len(set(values(noisy(raw_path, make())))) == 48  # One process repeats nothing.
    with pytest.raises(ValueError, match="can't be seeded") as error:
        list(ts.make_loader(noisy(raw_path, make()), num_workers=2))
    traceback.clear_frames(error.tb)  # Workers that are left to the collector take seconds to end.
    with pytest.raises(ValueError, match="can't be seeded"):
        list(noisy(raw_path, make(), rank=1, world_size=2))


def test_counters_caches_and_the_systems_entropy_are_not_refused(raw_path):
    counter, cache, calls = itertools.count(), {}, []
    for draw in (
        lambda: torch.randn(()) / (1 + next(counter)),
        lambda: next(counter) % 3,
        lambda: cache.setdefault("scale", torch.rand(())),
        lambda: int.from_bytes(os.urandom(3), "big"),
        lambda: np.random.default_rng().normal(),
        lambda: calls.append(1) or 0.0,
    ):
        assert len(values(noisy(raw_path, draw, rank=0, world_size=2))) == 24
    assert len(calls) == 24


def test_a_loaders_transform_draws_other_noise_on_each_rank(raw_path):
    def run(rank):
        torch.manual_seed(0)
        ranks = {"rank": rank, "world_size": 2}
        loader = ts.make_loader(ts.OfflineDataset(raw_path), 50, transform=Noise(), **ranks)
        return torch.cat([*loader, *loader]).tolist()

    assert run(0) == run(0) and len(set(run(0) + run(1))) == 2 * 8 * 8


def test_a_seed_sequence_that_a_function_spawns_from_is_seeded(raw_path):
    def noisy(trace):
        return trace.with_values(
            {"y": np.float64(np.random.default_rng(seeds.spawn(1)[0]).random())}
        )

    seeds, drawn = np.random.SeedSequence(0), set()
    for rank in range(2):
        stream = ts.TraceStream(raw_path, 50, rank=rank, world_size=2).map(noisy)
        drawn.update(y for batch in stream for y in batch["y"].tolist())
    assert len(drawn) == 400
