"""Params that a Pyro model initializes at random."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.nn import PyroModule, PyroParam

import tracestore as ts

UNIT = dist.Normal(0.0, 1.0)
PARAMS = ["eager", "lazy", "numpy", "latent", "module", "attribute", "rare", "rare lazy", "raw"]
pytestmark = pytest.mark.filterwarnings("ignore:.*makes no observation")


@pytest.fixture(autouse=True)
def own_params():
    with pyro.get_param_store().scope():
        yield


class Shift(PyroModule):
    def __init__(self):
        super().__init__()
        self.shift = PyroParam(torch.randn(()))

    def forward(self):
        return self.shift


def model():
    ts.tag("eager", pyro.param("eager", torch.randn(())))
    ts.tag("lazy", pyro.param("lazy", lambda: torch.rand(()), dist.constraints.positive))
    z = pyro.sample("z", UNIT)
    ts.tag("numpy", pyro.param("numpy", torch.tensor(np.random.rand())))
    ts.tag("latent", pyro.param("latent", z.clone()))
    ts.tag("module", pyro.module("net", torch.nn.Linear(1, 1), update_module_params=True).bias[0])
    ts.tag("attribute", Shift()())
    for _ in range(int(pyro.sample("count", dist.Poisson(1.0)))):
        pyro.sample("step", UNIT)
    if ts.sample("switch", UNIT) > 0.8 and z < 0.5:
        ts.tag("rare", pyro.param("rare", torch.randn(())))
        ts.tag("rare lazy", pyro.param("rare lazy", lambda: torch.randn(())))
    if torch.rand(()) < 0.3:
        ts.tag("raw", pyro.param("raw", torch.randn(())))
    pyro.sample("last", UNIT)


def values(traces):
    traces = list(traces)
    return {name: {t[name].item() for t in traces if name in t} for name in PARAMS}


def test_a_param_has_one_value_whatever_the_workers_the_seed_and_the_first_run(tmp_path):
    shared = list(ts.save_dataset(model, tmp_path / "two", 30, 5, seed=0, workers=2))
    expected = values(shared)
    assert all(len(found) == 1 for found in expected.values())
    assert len(set.union(*expected.values())) == len(PARAMS)
    for _ in range(2):  # The second time the params exist.
        assert [t.variables for t in ts.OnlineDataset(model, 30, seed=0)] == [
            trace.variables for trace in shared
        ]
    online = ts.OnlineDataset(model, 30, seed=0)
    for number in range(0, 30, 3):
        pyro.clear_param_store()
        assert online[number].variables == shared[number].variables
    pyro.clear_param_store()
    ts.record(model)
    assert values(ts.OnlineDataset(model, 30, seed=1)) == expected
    pyro.clear_param_store()
    loader = ts.make_loader(ts.OnlineDataset(model, 30, seed=2), 10, num_workers=2)
    assert values(trace for batch in loader for trace in batch.traces) == expected


NETWORK, SHIFT = torch.nn.Linear(1, 1), PyroModule[torch.nn.Linear](1, 1)


def with_networks():
    model()
    ts.tag("network", pyro.module("network", NETWORK).bias + SHIFT(torch.ones(1)))


def test_a_new_process_arrives_at_the_same_params(tmp_path):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        theirs = ts.save_dataset(with_networks, tmp_path, 30, seed=1, executor=pool)
    ours = ts.OnlineDataset(with_networks, 30, seed=0)
    assert values(ours) == values(theirs) and ours[0]["network"] == theirs[0]["network"]


HELD = {name: torch.nn.Linear(1, 1) for name in ("object", "method", "handled")}


class Holder:
    def __call__(self):
        ts.tag("bias", pyro.module("held", HELD["object"]).bias)

    def method(self):
        ts.tag("bias", self.network().bias)

    def network(self):
        return pyro.module("held", HELD["method"])


def handled():
    ts.tag("bias", pyro.module("held", HELD["handled"]).bias)


def test_a_new_process_gets_the_global_networks_however_the_model_reaches_them(tmp_path):
    models = Holder(), Holder().method, pyro.poutine.scale(handled, 2.0)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        for number, each in enumerate(models):
            pyro.clear_param_store()
            theirs = ts.save_dataset(each, tmp_path / str(number), 1, seed=0, executor=pool)
            assert theirs[0]["bias"] == ts.record(each)["bias"]


def test_a_param_that_exists_is_kept_and_a_constant_one_repeats_no_run():
    finished = []

    def plain():
        ts.tag("sum", pyro.param("own", torch.randn(())) + pyro.param("new", torch.tensor(1.0)))
        finished.append(None)

    pyro.param("own", torch.tensor(5.0))
    assert ts.record(plain)["sum"] == 6
    assert len(finished) == 1 and pyro.param("new") == 1


def test_a_run_that_fails_leaves_no_param_of_its_own():
    def failing(fails):
        ts.tag("w", pyro.param("w", torch.randn(())))
        if fails:
            raise ZeroDivisionError

    expected = ts.record(failing, args=(False,))["w"]
    pyro.clear_param_store()
    with pytest.raises(ZeroDivisionError):
        ts.record(failing, args=(True,))
    assert ts.record(failing, args=(False,))["w"] == expected


def test_a_model_may_clear_the_params_itself():
    def clearing():
        pyro.clear_param_store()
        for number in range(1 + int(3 * pyro.sample("u", dist.Uniform(0.0, 1.0)))):
            ts.tag("w", pyro.param(f"w{number}", torch.randn(())))

    assert len(list(ts.OnlineDataset(clearing, 8, seed=0))) == 8


def test_an_initial_value_that_no_seed_decides_is_refused(tmp_path):
    def unseeded():
        ts.tag("w", pyro.param("w", torch.tensor(np.random.default_rng().random())))

    for _ in range(2):
        with pytest.raises(ts.UnstorableError, match="param 'w'.*before"):
            ts.save_dataset(unseeded, tmp_path, 3, seed=0, max_failures=9)
