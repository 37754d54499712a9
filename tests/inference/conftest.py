import pytest

import tracestore as ts
from tests.support import branching
from tracestore.inference import InferenceNetwork, train


@pytest.fixture(scope="session")
def dataset(tmp_path_factory):
    return ts.save_dataset(branching, tmp_path_factory.mktemp("branching"), 2000, seed=0)


@pytest.fixture(scope="session")
def network(dataset):
    """Trained on `dataset`. Don't change it."""
    network = InferenceNetwork(dataset, width=32)
    train(network, dataset, num_traces=15_000, batch_size=128, learning_rate=0.01)
    return network
