import collections
import dataclasses
import functools
import itertools
import pickle
import random
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pandas
import pytest
import scipy.stats
import torch
from numpy.random import normal

import tracestore as ts
from tracestore.jobs.executors.engine import Engine
from tracestore.jobs.generate import generate
from tracestore.simulate.model.pickling import dumps, generator_types
from tracestore.simulate.model.reach import reachable
from tracestore.simulate.randomness import generators
from tracestore.simulate.runner import ModelRunner

MODULE_LEVEL = np.random.default_rng()
FROZEN = scipy.stats.norm()
FROZEN.random_state = np.random.default_rng(0)


def noise():
    return MODULE_LEVEL.random()


def uses_a_frozen_global():
    ts.tag("u", FROZEN.rvs())


class Detector:
    def __init__(self):
        self.parts = SimpleNamespace(generators=[np.random.RandomState()])

    def __call__(self):
        ts.tag("u", self.parts.generators[0].randn())


@dataclasses.dataclass(slots=True, eq=False)
class Slotted:
    rng: np.random.Generator

    def __call__(self):
        ts.tag("u", self.rng.random())


class Lazy:
    @functools.cached_property
    def rng(self):
        return np.random.default_rng(0)

    def __call__(self):
        ts.tag("u", self.rng.random())


def drawing(draw, held):
    return lambda: ts.tag("u", draw(held))


def slotted():
    return Slotted(np.random.default_rng(0))


def emulator():
    layers = torch.nn.Sequential(*(torch.nn.Linear(1, 1) for _ in range(100)))
    layers[-1].rng = np.random.default_rng(0)
    return layers


MODELS = {
    "global": lambda: lambda: ts.tag("u", noise()),
    "global, also by another way": lambda: lambda: ts.tag("u", noise() + MODULE_LEVEL.random()),
    "spawned": lambda: lambda: ts.tag("u", MODULE_LEVEL.spawn(1)[0].random()),
    "seed sequence": lambda: drawing(
        lambda seeds: np.random.default_rng(seeds.spawn(1)[0]).random(), np.random.SeedSequence(0)
    ),
    "attribute": Detector,
    "torch": lambda: drawing(lambda g: torch.rand((), generator=g).item(), torch.Generator()),
    "argument": lambda: functools.partial(lambda own: ts.tag("u", own.random()), random.Random()),
    "slots": slotted,
    "made on first use": Lazy,
    "imported from numpy": lambda: lambda: ts.tag("u", normal()),
    "imported from random": lambda: drawing(lambda draw: draw(0, 1), random.gauss),
    "frozen": lambda: drawing(lambda prior: prior.rvs(), scipy.stats.norm()),
    "frozen in a module": lambda: uses_a_frozen_global,
    "long list": lambda: drawing(lambda held: held[-1](), [*range(9000), random.Random(0).random]),
    "deque": lambda: drawing(lambda held: held[0].random(), collections.deque([random.Random()])),
    "array": lambda: drawing(lambda held: held[0].random(), np.array([random.Random(0)])),
    "emulator": lambda: drawing(lambda held: held[-1].rng.random(), emulator()),
    "set": lambda: drawing(lambda held: min(s.rng.random() for s in held), {slotted(), slotted()}),
}


@pytest.mark.parametrize("name", MODELS)
def test_every_generator_is_seeded_for_each_run_wherever_it_is_made(tmp_path, name):
    def saved(folder, **options):
        dataset = ts.save_dataset(MODELS[name](), tmp_path / folder, 12, 4, seed=0, **options)
        return dataset.stack("u")["u"].tolist()

    expected = saved("alone")
    assert len(set(expected)) == 12 and saved("workers", workers=2) == expected
    with ThreadPoolExecutor(1) as thread:
        assert saved("executor", executor=thread) == expected
    online = ts.OnlineDataset(MODELS[name](), 12, seed=0)
    loader = torch.utils.data.DataLoader(online, 4, num_workers=1, collate_fn=lambda b: b)
    assert [u for batch in loader for u in batch["u"].tolist()] == expected
    assert online[7]["u"] == expected[7]


def test_the_run_that_starts_an_accelerator_is_seeded_too(monkeypatch):
    """A stand-in with the interface of torch.cuda. The model can't see its generator."""

    def first_draws(unseeded):
        device, started = random.Random(unseeded), []
        backend = SimpleNamespace(
            is_initialized=lambda: bool(started),
            manual_seed_all=device.seed,
            get_rng_state_all=device.getstate,
            set_rng_state_all=device.setstate,
            rand=lambda: started.append(True) or device.random(),
        )
        monkeypatch.setattr(torch, "npu", backend, raising=False)
        online = ts.OnlineDataset(lambda: ts.tag("u", torch.npu.rand()), 3, seed=0)
        return [trace["u"] for trace in online]

    assert first_draws(1) == first_draws(2) and len(set(first_draws(3))) == 3


class LazyInABranch(Lazy):
    def __call__(self):
        ts.tag("u", self.rng.random() if random.random() < 0.3 else random.random())


class LazyAndFailing(Lazy):
    def __call__(self):
        if ts.tag("u", self.rng.random()) > 0.6:  # As the first draw of the seed 0 is.
            raise OverflowError


@pytest.mark.parametrize("model", [LazyInABranch, LazyAndFailing])
def test_a_generator_is_seeded_whichever_run_makes_it(tmp_path, model):
    def saved(folder, model, **options):
        path = tmp_path / folder
        dataset = ts.save_dataset(model, path, 24, 6, seed=0, max_failures=99, **options)
        return dataset.stack("u")["u"].tolist()

    used = model()
    expected = saved("alone", used)
    assert len(set(expected)) == 24
    assert saved("again", used) == saved("workers", model(), workers=2) == expected


def test_a_late_generator_of_a_large_model_is_refused_in_workers(tmp_path, monkeypatch):
    """Such a model is searched only now and then. Each run here takes ten seconds."""

    def model():
        held.append(random.Random(0) if len(held) == 3002 else None)
        ts.tag("u", random.random())

    held, calls = [None] * 3000, itertools.count()
    clock = SimpleNamespace(monotonic=lambda: 10 * len(held) + next(calls))
    monkeypatch.setattr(generators, "time", clock)
    simulator = ModelRunner(model)
    simulator.check_parallel()
    with pytest.raises(ts.SimulatorError, match="made the generator .* after its first run"):
        generate(simulator, tmp_path, engine=Engine(), num_traces=20, num_traces_per_file=1, seed=0)


def test_a_seed_sequence_that_spawns_nothing_keeps_its_numbers(tmp_path):
    model = drawing(lambda seeds: np.random.default_rng(seeds).random(), np.random.SeedSequence(0))
    stored = ts.save_dataset(model, tmp_path, 3, seed=0).stack("u")["u"]
    assert stored.tolist() == [np.random.default_rng(0).random()] * 3


def test_the_search_finds_what_a_library_holds_and_stays_out_of_its_code():
    class Noise:
        def draw(self):
            return noise()

    class Frame(pandas.DataFrame):
        noise = Noise

    own = random.Random(0)
    frame = Frame({"a": [1.0]})
    frame.attrs["rng"] = own
    found, count = reachable((frame,), generator_types())
    assert {id(own), id(MODULE_LEVEL.bit_generator)} == {*map(id, found)} and count < 50_000


def test_the_search_does_not_follow_an_assert_into_the_test_session():
    def model(x):
        assert x == pytest.approx(MODULE_LEVEL.random())

    found, count = reachable((model,), generator_types())
    assert found == [MODULE_LEVEL.bit_generator] and count < 1000


def test_tensors_reach_a_worker_as_they_are():
    marked, shared = torch.ones(2), torch.arange(6)
    marked.unit = "kg"
    tensors = [
        *(marked, shared, shared, shared[2:], shared.view(2, 3).T, torch.tensor(True)),
        *(torch.ones(0, 3), torch.ones(2, dtype=torch.bfloat16), torch.tensor([1j]).conj()),
        *(torch.ones(2, requires_grad=True), torch.nn.Parameter(torch.ones(1, 2))),
        torch.ones(2, 1, 3, 3).to(memory_format=torch.channels_last),
    ]
    *copies, sparse = pickle.loads(dumps([*tensors, torch.eye(2).to_sparse()]))
    for tensor, copy in zip(tensors, copies, strict=True):
        torch.testing.assert_close(copy, tensor, rtol=0, atol=0, check_stride=True)
        assert (type(copy), copy.requires_grad) == (type(tensor), tensor.requires_grad)
    assert copies[0].unit == "kg" and copies[1] is copies[2] and sparse.is_sparse
