"""Sources of a stream, and training and validation sets, that share traces."""

import pytest
from torch.distributions import Bernoulli

import tracestore as ts
from tests.support import branching, walk
from tracestore.inference import InferenceNetwork, train


def coin(p=0.5):
    ts.sample("k", Bernoulli(p))


def copy_of(dataset, path):
    with ts.TraceWriter(path) as writer:
        for trace in dataset:
            writer.add(trace)
    return ts.OfflineDataset(path)


def saved(path, model=branching, count=60, seed=0, **options):
    return ts.save_dataset(model, path, count, seed=seed, **options)


#: Each gives two datasets, from the shared one of seed 0, its sorted copy and an empty folder.
SHARING = {
    "the same": lambda raw, ordered, path: (raw, raw),
    "one trace of a part": lambda raw, ordered, path: (raw[:200], raw[199:]),
    "sorted": lambda raw, ordered, path: (raw[200:201], ordered),
    "other splits": lambda raw, ordered, path: (raw.split([0.9, 0.1])[0], ordered[390:]),
    "the same seed": lambda raw, ordered, path: (ordered, saved(path)),
    "another name": lambda raw, ordered, path: (raw, saved(path, lambda: branching())),
    "a copy": lambda raw, ordered, path: (raw, copy_of(raw[360:], path)),
    "discrete": lambda raw, ordered, path: (saved(path / "a", coin), saved(path / "b", coin, 5)),
}
APART = {
    "a split": lambda raw, ordered, path: (raw.split([0.9, 0.1])[0], ordered.split([0.9, 0.1])[1]),
    "slices": lambda raw, ordered, path: (raw[:200], raw[200:]),
    "another seed": lambda raw, ordered, path: (raw, saved(path, seed=1)),
    "an extension": lambda raw, ordered, path: (raw, saved(path, count=420)[400:]),
    "other arguments": lambda raw, ordered, path: (raw, saved(path, args=(0.5,))),
    "discrete": lambda raw, ordered, path: (saved(path / "a", coin), saved(path / "b", coin, 5, 1)),
    "another coin": lambda raw, _, path: (
        saved(path / "a", coin),
        saved(path / "b", coin, args=[0.6]),
    ),
}


@pytest.fixture
def made(raw_path, sorted_path, tmp_path):
    return ts.OfflineDataset(raw_path), ts.OfflineDataset(sorted_path), tmp_path


@pytest.fixture(scope="module")
def network(raw_path):
    return InferenceNetwork(ts.OfflineDataset(raw_path), width=4)


@pytest.mark.parametrize("name", SHARING)
def test_datasets_that_share_traces_are_refused(name, made, network):
    first, second = SHARING[name](*made)
    with pytest.raises(ValueError, match="source 0.*source 1.*share traces.*own seed"):
        ts.TraceStream([first, second], 8)
    for training in (first, ts.TraceStream(first, 8)):
        with pytest.raises(ValueError, match="validation set .* shares traces"):
            train(network, training, validation=second, num_traces=8)


@pytest.mark.parametrize("name", APART)
def test_datasets_without_a_common_trace_are_accepted(name, made, network):
    first, second = APART[name](*made)
    assert sum(map(len, ts.TraceStream([first, second], 8))) == len(first) + len(second)
    if "z" in first.addresses:
        assert train(network, first, validation=second, num_traces=8)[-1].validation > 0


@pytest.mark.parametrize(("model", "options"), [(branching, {}), (walk, {"vectorize": 20})])
def test_an_online_dataset_makes_the_traces_of_its_seed(model, options, tmp_path):
    def online(length, seed=0):
        return ts.OnlineDataset(model, length, seed=seed, **options)

    stored = saved(tmp_path, model, **options)
    network = InferenceNetwork(stored, width=4)
    for pair in (online(10), stored[25:]), (stored, online(5)), (online(10), online(5)):
        with pytest.raises(ValueError, match="shares traces"):
            train(network, pair[0], validation=pair[1], num_traces=30)
    for pair in (online(10), stored[40:]), (stored, online(5, 1)), (online(10, None), stored):
        assert train(network, pair[0], validation=pair[1], num_traces=30)[-1].num_traces >= 30
