"""Resuming or extending a seed with a model that may have changed."""

import ctypes
import itertools
import os
import time

import numpy as np
import pytest
from torch.distributions import Normal

import tracestore as ts
from tests.jobs.rig import files


class Model:
    def __init__(self, centre=0.0, noise=lambda: 0.0, bug=False):
        self.centre, self.noise, self.bug, self.cache = centre, noise, bug, {}

    def __call__(self):
        x = ts.sample("x", Normal(self.centre, 1.0))
        self.cache[len(self.cache)] = x
        if self.bug and x > 2:
            raise OverflowError
        ts.observe("y", None, x + self.noise())
        ts.tag("hour", time.time() // 3600 + self.bug)


@pytest.mark.parametrize(("count", "workers"), [(40, 1), (60, 1), (60, 2)])
def test_a_changed_model_is_refused_unless_that_is_allowed(tmp_path, count, workers):
    ts.save_dataset(Model(), tmp_path, 40, 10, seed=0)
    before, options = files(tmp_path), {"seed": 0, "workers": workers}
    with pytest.raises(ts.JobConflictError, match="20 of 20.*'x' in trace 0.*allow_changed_model"):
        ts.save_dataset(Model(0.1), tmp_path, count, 10, **options)
    assert files(tmp_path) == before
    dataset = ts.save_dataset(Model(0.1), tmp_path, count, 10, allow_changed_model=True, **options)
    assert len(dataset) == count


@pytest.mark.parametrize("max_failures", [0, 2])
def test_a_job_resumes_once_a_rare_bug_is_fixed(tmp_path, max_failures):
    with pytest.raises(ts.SimulatorError):
        ts.save_dataset(Model(bug=True), tmp_path, 400, 5, seed=0, max_failures=max_failures)
    assert list(tmp_path.glob("*.sqlite"))
    assert len(ts.save_dataset(Model(), tmp_path, 400, 5, max_failures=9)) == 400


@pytest.mark.filterwarnings("error:.*gives other traces")
@pytest.mark.parametrize(
    "noise",
    [
        lambda: np.random.default_rng().random(),
        itertools.count().__next__,
        lambda: os.urandom(1)[0],
    ],
    ids=["unseeded", "counter", "discrete"],
)
def test_a_model_that_cannot_repeat_itself_is_judged_by_what_it_can(tmp_path, noise):
    ts.save_dataset(Model(noise=noise), tmp_path, 20, seed=0)
    assert len(ts.save_dataset(Model(noise=noise), tmp_path, 30, seed=0)) == 30
    with pytest.raises(ts.JobConflictError, match="'x'"):
        ts.save_dataset(Model(5.0, noise), tmp_path, 40, seed=0)


def native_noise():
    drand48 = ctypes.CDLL(None).drand48
    drand48.restype = ctypes.c_double
    return drand48()


@pytest.mark.parametrize("options", [{"workers": 2}, {"task": 0, "num_tasks": 2}])
def test_native_noise_that_every_process_repeats_is_reported(tmp_path, options):
    """Added to fresh draws, it leaves no two stored values equal."""
    with pytest.warns(UserWarning, match="'y' of .* depends on state that no seed sets"):
        ts.save_dataset(Model(noise=native_noise), tmp_path, 50, 25, seed=0, **options)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("noise", [lambda: np.random.default_rng().normal(), np.random.normal])
def test_noise_from_the_system_or_from_the_seed_is_not(tmp_path, noise):
    assert len(ts.save_dataset(Model(noise=noise), tmp_path, 50, 25, seed=0, workers=2)) == 50
