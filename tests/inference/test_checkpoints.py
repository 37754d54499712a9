import pytest
import torch

import tracestore as ts
from tests.inference.encoders import Failing, interrupt
from tests.support import branching
from tracestore.inference import InferenceNetwork, train
from tracestore.inference.training import run as runs

SOURCES = {
    "part": lambda dataset: dataset[:400],
    "stream": lambda dataset: ts.TraceStream(dataset[:400], 25, steps_per_epoch=7),
    "online": lambda dataset: ts.OnlineDataset(branching, 100, seed=1),
}


def run(dataset, checkpoint, encoder=None, source="part", network=(), **changed):
    """Returns the history and the weights."""
    arguments = {"width": 8, "encoders": {"y": encoder or Failing()}, **dict(network)}
    network = InferenceNetwork(dataset[:400], **arguments)
    options = {"num_traces": 900, "batch_size": 25, "checkpoint": checkpoint, **changed}
    return train(network, SOURCES[source](dataset), **options), network.state_dict()


def assert_same(first, second):
    assert first[0] == second[0]
    torch.testing.assert_close(first[1], second[1], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("source", SOURCES)
def test_an_interrupted_run_resumes_to_the_same_weights_and_history(
    dataset, tmp_path, monkeypatch, source
):
    whole, path = run(dataset, None, source=source), tmp_path / "run.pt"
    monkeypatch.setattr(runs, "_CHECKPOINT_SECONDS", 0)  # Between evaluations too.
    with pytest.raises(KeyboardInterrupt):
        run(dataset, path, Failing(28, interrupt), source)
    for steps_left in (12, 0):  # The second time the run is already over.
        assert_same(run(dataset, path, Failing(steps_left + 1, interrupt), source), whole)


def test_a_run_that_stops_by_itself_resumes_to_the_same_end(dataset, tmp_path):
    options = {"num_traces": None, "batch_size": 180, "learning_rate": 1e-7}
    whole, path = run(dataset, None, **options), tmp_path / "run.pt"
    with pytest.raises(KeyboardInterrupt):
        run(dataset, path, Failing(100, interrupt), **options)
    assert_same(run(dataset, path, **options), whole)


def test_a_larger_num_traces_extends_a_run_as_if_it_had_never_ended(dataset, tmp_path):
    first, _ = run(dataset, tmp_path / "run.pt", num_traces=380)
    extended, whole = run(dataset, tmp_path / "run.pt")[0], run(dataset, None)[0]
    assert extended[: len(first)] == first and extended[-1] == whole[-1]


@pytest.mark.parametrize(
    ("changed", "field"),
    [
        ({"seed": 1}, "seed"),
        ({"batch_size": 30}, "batch_size"),
        ({"num_traces": 30}, "num_traces"),
        ({"validation": False}, "validation"),
        ({"network": {"weighted": False}}, "weighted"),
        ({"network": {"width": 16}}, "width"),
    ],
)
def test_the_checkpoint_of_another_run_is_refused(dataset, tmp_path, changed, field):
    run(dataset, tmp_path / "run.pt", num_traces=50)
    with pytest.raises(ValueError, match=f"run.pt is the checkpoint of another run.*{field}"):
        run(dataset, tmp_path / "run.pt", **changed)
