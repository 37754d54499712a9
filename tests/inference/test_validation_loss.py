"""The validation loss is a mean under the importance weights of the validation traces."""

import pytest
import torch

import tracestore as ts
from tracestore.inference import InferenceNetwork, train


@pytest.mark.parametrize("offset", [-20.0, 20.0])
def test_the_validation_loss_is_weighted_whatever_the_scale_of_the_weights(offset, tmp_path):
    z, noise = torch.randn(2, 200, generator=torch.Generator().manual_seed(0))
    with ts.TraceWriter(tmp_path) as writer:
        writer.add_arrays({"z": z}, {"y": z + noise}, log_importance_weights=z.tanh() + offset)
    dataset = ts.OfflineDataset(tmp_path)
    training, validation = dataset[abs(z.numpy()) > 1], dataset[abs(z.numpy()) <= 1]
    network = InferenceNetwork(training, width=8)
    # With a learning rate of zero, the network that is returned is the one that was validated.
    [losses] = train(network, training, validation=validation, num_traces=1, learning_rate=0.0)

    batch = ts.collate(validation)
    weights = batch.log_importance_weights.softmax(0).float()
    assert losses.validation == pytest.approx(-(weights @ network.log_prob(batch)).item(), rel=1e-4)
