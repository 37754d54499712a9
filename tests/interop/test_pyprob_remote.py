import tempfile

import pyprob
import pytest
from torch.utils.data import DataLoader

import tracestore as ts
from tests.interop.ppx_support import serving, simulator
from tracestore.interop.pyprob import learn_inference_network, remote

pytestmark = pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")


@pytest.fixture
def folder():
    """pytest's own folders may be too long for a socket."""
    with tempfile.TemporaryDirectory() as path:
        yield path


def with_rounded_tag(variable):
    if variable.kind != "tag":
        return variable
    return ts.Variable(variable.address, variable.value.float(), kind="tag", name=variable.name)


@pytest.mark.parametrize("name", ["summing", "families"])
def test_a_ppx_simulator_gives_the_traces_of_a_remote_model(folder, name):
    with serving(folder, name) as (address, _):
        theirs = list(ts.OnlineDataset(pyprob.RemoteModel(address), 6, seed=0))
    ours = list(ts.OnlineDataset(simulator(name), 6, seed=0))
    for own, other in zip(ours, theirs, strict=True):
        assert list(map(with_rounded_tag, own.variables)) == list(other.variables)
    assert ours[0].variables[1].address.endswith(("0x2a]__Normal__1", "0x10]__Uniform__1"))


def test_a_remote_model_is_inflated_and_has_no_workers(tmp_path, folder):
    with serving(folder) as (address, _):
        model = pyprob.RemoteModel(address)
        dataset = ts.save_dataset(model, tmp_path / "a", 20, 8, seed=0, prior_inflation=True)
        again = ts.OnlineDataset(model, 20, seed=0, prior_inflation=True)[5]
        with pytest.raises(ValueError, match="one connection"):
            next(iter(DataLoader(ts.OnlineDataset(model, 2), num_workers=1)))
        for shared in (model, model.condition(bool)):
            with pytest.raises(ValueError, match="one connection, to ipc://"):
                ts.save_dataset(shared, tmp_path / "b", 4, 2, workers=2)
        with pytest.raises(ValueError, match="ended by a timeout; use .*ppx.Simulator"):
            ts.save_dataset(model, tmp_path / "b", 4, timeout=1)
    assert again.variables == dataset[5].variables
    assert {trace.length_controlled for trace in dataset} == {2, 3}
    for trace in dataset:
        assert abs(trace["y"] - trace["total"]) < 1
        assert trace.log_importance_weight != 0
    assert not (tmp_path / "b").exists()


def test_a_dead_simulator_is_an_error_and_training_needs_none(tmp_path, folder, monkeypatch):
    with serving(folder, "faulty", "crash") as (address, _):
        model = pyprob.RemoteModel(address)
        with pytest.raises(ts.SimulatorError, match="lost its simulator"):
            ts.save_dataset(model, tmp_path, 20, 1, seed=0)
    with monkeypatch.context() as patch:
        patch.setattr(remote, "_CONNECT_SECONDS", 0.1)
        with pytest.raises(ts.SimulatorError, match="^no simulator is listening"):
            ts.save_dataset(model, tmp_path, 20, 1, seed=0, max_failures=100)
    with serving(folder, "faulty", "none"):
        dataset = ts.save_dataset(model, tmp_path, 20, 1, seed=0)
    learn_inference_network(model, dataset, 8, batch_size=4, observe_embeddings={"y": {"dim": 4}})
    assert model._inference_network._total_train_traces >= 8
