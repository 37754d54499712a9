"""Long observations of many lengths are read in pieces, with the same results."""

import pytest
import torch
from torch.distributions import Normal

import tracestore as ts
from tests.storage.harm import in_child
from tracestore.inference import InferenceNetwork
from tracestore.inference.network import scaling, series


def walk(longest):
    drift = ts.sample("drift", Normal(0.0, 1.0))
    length = int(torch.randint(longest // 2, longest, ()))
    ts.observe("y", None, (drift + torch.randn(length)).cumsum(0))


@pytest.mark.parametrize("encoder", ["series", "set"])
def test_pieces_give_what_the_whole_does(tmp_path, monkeypatch, encoder):
    dataset = ts.save_dataset(walk, tmp_path, 60, args=(40,), seed=0)

    def read():
        core = InferenceNetwork(dataset, encoders={"y": encoder}).core
        observed = core.read_observations(ts.collate(list(dataset)))
        return core.statistics.tensors["axis 0"], observed.axes[0].features, observed.summary

    whole = read()
    for module, name in (series, "_PIECE"), (series, "_LONG"), (scaling, "_PIECE"):
        monkeypatch.setattr(module, name, 3 if name == "_LONG" else 100)
    torch.testing.assert_close(read(), whole, rtol=1e-4, atol=1e-4)


def test_a_network_for_long_series_is_made_in_little_memory(tmp_path):
    dataset = ts.save_dataset(walk, tmp_path, 40, args=(200_000,), seed=0)  # 24 MB
    assert "series" in in_child(lambda: str(InferenceNetwork(dataset)), memory=350 << 20)
