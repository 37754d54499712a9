"""torch's meta device holds no data, and raises where a tensor from another device is mixed in."""

import pytest
import torch

import tracestore as ts
from tests.inference.test_drawing import MODELS
from tracestore.inference import InferenceNetwork


def with_other_encoders(rows):
    z = ts.sample("z", torch.distributions.Normal(torch.zeros(rows), 1.0))
    ts.observe("image", None, z[:, None, None, None] + torch.randn(*rows, 3, 20, 20))
    ts.observe("own", None, z, where=z > 0)


@pytest.mark.parametrize("body", [*MODELS, with_other_encoders])
def test_a_training_step_leaves_no_tensor_on_the_cpu(body, tmp_path):
    dataset = ts.save_dataset(lambda n: body([n]), tmp_path, 100, seed=0, vectorize=100)
    encoders = {"own": torch.nn.Linear(1, 2)} if body is with_other_encoders else {}
    network = InferenceNetwork(dataset, width=8, encoders=encoders).to("meta")
    batch = dataset.__getitems__(range(20))
    network(batch).backward()
    assert network.log_prob(batch).is_meta
    assert sum(each.grad is not None for each in network.parameters()) > 10
