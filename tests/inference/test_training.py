import math

import pytest
import torch
from torch import nn

import tracestore as ts
from tests.support import branching
from tracestore.inference import InferenceNetwork, train


class Failing(nn.Sequential):
    """An encoder with dropout that goes wrong in one of its training steps."""

    def __init__(self, step=None, fault=None):
        torch.manual_seed(0)
        super().__init__(nn.Linear(1, 8), nn.Dropout(0.2))
        self.left, self.fault = step, fault

    def forward(self, values):
        if self.training and self.left is not None:
            self.left -= 1
        return self.fault(values) if self.left == 0 else super().forward(values)


def interrupt(values):
    raise KeyboardInterrupt


def test_an_interrupted_run_resumes_to_the_same_weights_and_history(dataset, tmp_path):
    training, validation = dataset[:300].split([0.8, 0.2], stable=True)

    def run(encoder, checkpoint, **changed):
        network = InferenceNetwork(training, width=8, encoders={"y": encoder})
        options = {"num_traces": 1000, "batch_size": 25, "checkpoint": checkpoint, **changed}
        return train(network, training, validation=validation, **options), network.state_dict()

    history, weights = run(Failing(), None)
    with pytest.raises(KeyboardInterrupt):
        run(Failing(27, interrupt), tmp_path / "run.pt")
    for steps_left in (20, 1):  # The second time the run is already over.
        resumed = run(Failing(steps_left + 3, interrupt), tmp_path / "run.pt")
        assert resumed[0] == history
        torch.testing.assert_close(resumed[1], weights, rtol=0, atol=0)
    for changed in ({"seed": 1}, {"batch_size": 30}, {"num_traces": 500}):
        with pytest.raises(ValueError, match=f"checkpoint of another run.*{next(iter(changed))}"):
            run(Failing(), tmp_path / "run.pt", **changed)


def test_the_weights_with_the_best_validation_loss_are_kept(dataset):
    training, validation = dataset[:12], dataset[12:200]
    network = InferenceNetwork(training, width=16)
    history = train(network, training, validation=validation, num_traces=1500, learning_rate=0.02)
    losses = [entry.validation for entry in history]
    assert history[-1].num_traces == 1500 and history[-1].training < history[0].training
    [batch] = ts.make_loader(validation, len(validation))
    assert network(batch).item() <= min(losses) + 1e-4 < losses[-1] - 0.1


def test_a_loss_that_turns_nan_stops_the_run_with_the_last_good_weights(dataset):
    encoder = Failing(25, lambda values: torch.full([len(values), 8], math.nan))
    network, [batch] = (
        InferenceNetwork(dataset, encoders={"y": encoder}),
        ts.make_loader(dataset, 2000),
    )
    before = network.eval()(batch)
    with pytest.raises(ts.TraceStoreError, match="became NaN or infinite after 1,.00 traces"):
        train(network, dataset, num_traces=4000, batch_size=50)
    encoder.left = None
    assert network(batch) < before


@pytest.mark.parametrize("source", ["stream", "online"])
def test_streams_and_online_datasets_train_too(dataset, source):
    network = InferenceNetwork(dataset, width=8)
    traces = ts.TraceStream(dataset, 64) if source == "stream" else ts.OnlineDataset(branching, 256)
    state = torch.get_rng_state()
    assert 512 <= train(network, traces, num_traces=512)[-1].num_traces < 600
    assert torch.equal(state, torch.get_rng_state())
