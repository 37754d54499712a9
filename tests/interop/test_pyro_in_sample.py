"""Pyro's distributions in tracestore's own statements."""

import pyro
import pyro.distributions as dist
import pytest
import torch

import tracestore as ts
from tests.interop.test_pyro import FAMILIES
from tests.support import python
from tracestore.trace.distributions import codecs


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: type(family).__name__)
def test_a_family_is_stored_as_in_a_pyro_model(family):
    ours = ts.record(lambda: ts.sample("x", family), prune=False).variable("x")
    assert torch.allclose(ours.distribution.log_prob(ours.value), ours.log_prob, atol=1e-5)
    assert ours.family == ts.record(lambda: pyro.sample("x", family)).variable("x").family


def test_a_users_own_codec_comes_first(monkeypatch):
    monkeypatch.setitem(codecs._by_type, dist.Laplace, None)  # Removes it after the test.
    ts.register_codec(dist.Laplace, ["loc", "scale"], name="test.Laplace")
    trace = ts.record(lambda: ts.sample("x", dist.Laplace(0.0, 1.0)))
    assert type(trace.variable("x").distribution) is dist.Laplace


def test_a_writer_needs_no_import_of_the_plug_in(tmp_path):
    program = (
        "import sys, torch, pyro.distributions as dist, tracestore as ts\n"
        "priors = {'a': dist.Logistic(0.0, 2.0), 'b': dist.Normal(0.0, 3.0)}\n"
        "with ts.TraceWriter(sys.argv[1]) as writer:\n"
        "    writer.add_arrays({name: torch.zeros(2) for name in priors}, distributions=priors)"
    )
    python("-c", program, tmp_path)
    stored = [
        (v.family, float(v.distribution.scale)) for v in ts.OfflineDataset(tmp_path)[0].variables
    ]
    assert stored == [("pyro.Logistic", 2), ("Normal", 3)]
