"""The models of other frameworks are stopped at the limits of a trace too."""

import pyprob
import pyro
import pytest
import torch

import tracestore as ts
from tests.simulate.test_endless_runs import endless, low_limits, refused  # noqa: F401

pytestmark = [
    pytest.mark.usefixtures("low_limits"),
    pytest.mark.parametrize(
        ("value", "message"), [(torch.tensor(1.0), "variables"), (torch.ones(9999), "bytes")]
    ),
]
PYRO = {
    "sample": lambda value: pyro.sample("z", pyro.distributions.Delta(value)),
    "observe": lambda value: pyro.sample("z", pyro.distributions.Normal(value, 1), obs=value),
    "deterministic": lambda value: pyro.deterministic("z", value),
}


@pytest.mark.parametrize("statement", PYRO)
def test_an_endless_pyro_model(statement, value, message):
    refused(lambda: ts.record(endless(PYRO[statement], value)), message)


PYPROB = {
    "sample": lambda value: pyprob.sample(pyprob.distributions.Normal(value, 1), address="z"),
    "observe": lambda value: pyprob.observe(pyprob.distributions.Normal(value, 1), address="z"),
}


@pytest.mark.parametrize("statement", PYPROB)
def test_an_endless_pyprob_model(statement, value, message):
    class Endless(pyprob.Model):
        def forward(self):
            while True:
                PYPROB[statement](value)

    refused(lambda: ts.record(Endless()), message)
