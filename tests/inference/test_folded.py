"""Folded layers give what the layers of training give."""

import pytest
import torch
from torch.distributions import Categorical, Normal

import tracestore as ts
from tracestore.inference import InferenceNetwork
from tracestore.inference.network.slots import FEATURES
from tracestore.inference.sampling.folded import FoldedLayers

WIDTH, RUNS, COPIES = 8, 5, 3
SHAPES = [(1, 1), (RUNS, 1), (1, COPIES), (RUNS, COPIES)]


@pytest.fixture(scope="module")
def layers(tmp_path_factory):
    def model(n):
        ts.observe("y", Normal(ts.sample("k", Categorical(torch.ones(n, 4))).float(), 1.0))

    dataset = ts.save_dataset(model, tmp_path_factory.mktemp("runs"), 100, seed=0, vectorize=100)
    layers = InferenceNetwork(dataset, width=WIDTH).core.frozen().layers
    generator = torch.Generator().manual_seed(0)
    for each in layers.parameters():
        each.normal_(0, 0.3, generator=generator)
    return layers


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("index_shape", SHAPES)
@pytest.mark.parametrize("outputs", [2, 4, 6])
def test_folding_keeps_the_outputs_however_inputs_broadcast(layers, shared, index_shape, outputs):
    def rows(part):
        return part.expand(RUNS, COPIES, -1).flatten(0, 1)

    generator = torch.Generator().manual_seed(0)
    table = torch.randn(4, WIDTH, generator=generator)
    index = torch.randint(4, index_shape, generator=generator)
    sizes = [*[layers.message_size] * 3, FEATURES]
    *memory, features = (
        torch.randn(*shape, size, generator=generator) for shape, size in zip(SHAPES, sizes)
    )
    is_shared = torch.full([RUNS * COPIES], shared)
    state = layers.state(rows(table[index]), rows(features), list(map(rows, memory)), is_shared)

    folded = FoldedLayers.fold(layers, layers.category_head, shared).first_outputs(outputs)
    for _ in range(2):  # The first call must leave the weights and the inputs as they were.
        found = folded([(table, index)], [features, *memory])
        torch.testing.assert_close(found, layers.category_head.factors(state, outputs))
