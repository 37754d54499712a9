"""Models written for pyprob alone, and ways to write and read its own files."""

import sys
from contextlib import contextmanager

import numpy as np
import pyprob
import torch
from pyprob import distributions as pd
from pyprob.nn.dataset import OfflineDatasetFile, OnlineDataset

# Importing pyprob changed this for the whole process, whose other tests are about the default.
if sys.platform == "linux":
    torch.multiprocessing.set_sharing_strategy("file_descriptor")


class Branching(pyprob.Model):
    """Every family that pyprob's networks can learn, in three structures."""

    def forward(self, shift=0.0, noise=0.5):
        k = pyprob.sample(pd.Categorical([0.5, 0.3, 0.2]), name="k")
        total = pyprob.sample(pd.Uniform(-1.0, 1.0), address="offset") + shift
        for _ in range(int(k) + 1):
            total = total + pyprob.sample(pd.Normal(0.0, 1.0), name="z")
        total = total + pyprob.sample(pd.Poisson(2.0)) * pyprob.sample(pd.Bernoulli(0.2))
        pyprob.sample(pd.Uniform(0.0, 1.0), control=False)
        pyprob.sample(pd.Uniform(total, total + 1), name="rough", control=False)
        pyprob.tag(total, name="total")
        pyprob.observe(pd.Normal(total, noise), name="y")
        return total


def families():
    normals = [pd.Normal(-2.0, 1.0), pd.Normal(2.0, 0.5)]
    unlike = [pd.Normal(0.0, 1.0), pd.TruncatedNormal(0.0, 2.0, -1.0, 3.0), pd.Mixture(normals)]
    rows = [pd.Normal([0.0, 1.0, 2.0], 1.0), pd.Normal([5.0, 6.0, 7.0], 2.0)]
    return {
        "bernoulli": pd.Bernoulli(0.3),
        "bernoulli_logits": pd.Bernoulli(logits=[0.3, -1.0]),
        "beta": pd.Beta(2.0, 5.0),
        "scaled_beta": pd.Beta([2.0, 3.0], 5.0, low=-3.0, high=7.0),
        "binomial": pd.Binomial(9, 0.4),
        "categorical": pd.Categorical([0.1, 0.2, 0.4]),
        "categorical_logits": pd.Categorical(logits=[[0.1, 2.0], [1.0, -1.0]]),
        "exponential": pd.Exponential(1.5),
        "gamma": pd.Gamma(2.0, 3.0),
        "log_normal": pd.LogNormal(0.5, 0.2),
        "mixture": pd.Mixture(normals, [1.0, 3.0]),
        "mixture_unlike": pd.Mixture([unlike[0], unlike[2], pd.Mixture(normals, [2.0, 1.0])]),
        "mixture_truncated": pd.Mixture([unlike[1], pd.TruncatedNormal(1.0, 1.0, -1.0, 3.0)]),
        "mixture_batched": pd.Mixture(rows, [[1.0, 1.0], [1.0, 2.0], [3.0, 1.0]]),
        "normal": pd.Normal(torch.arange(6.0).reshape(2, 3).T, 0.5),
        "poisson": pd.Poisson(4.0),
        "truncated": pd.TruncatedNormal(1.0, 2.0, -0.5, 2.5),
        "uniform": pd.Uniform(-2.0, [1.0, 4.0]),
        "von_mises": pd.VonMises(0.5, 2.0),
        "weibull": pd.Weibull(1.5, 2.5),
    }


class Zoo(pyprob.Model):
    """One choice from each family, a factor, and tags of many types."""

    def forward(self):
        for name, distribution in families().items():
            pyprob.sample(distribution, name=name, address=name)
        pyprob.factor(log_prob=-1.5, name="penalty")
        for name, value in TAGS.items():
            pyprob.tag(value, name=name)
        pyprob.observe(pd.Normal(torch.zeros(30, 30), 1.0), name="image")
        return {"done": True}


TAGS = {
    "text": "héllo",
    "number": 2.5,
    "nothing": None,
    "array": np.asfortranarray(np.arange(6, dtype=np.int16).reshape(2, 3)),
    "scalar": np.float32(0.1),
    "slice": torch.arange(20.0, dtype=torch.float64)[3:15:4],
    "brain": torch.tensor([1.5], dtype=torch.bfloat16),
    "conjugate": torch.tensor([1 + 2j]).conj(),
    "empty": torch.zeros(0, 3),
    "nested": {"a": [1, (torch.tensor(True), b"raw")], "b": 1j},
}


class Tagging(pyprob.Model):
    """Tags each of the given values in turn."""

    def __init__(self, *values):
        super().__init__()
        self.values, self.runs = values, 0

    def forward(self):
        x = pyprob.sample(pd.Normal(0.0, 1.0), name="x")
        pyprob.tag(self.values[self.runs % len(self.values)], name="extra")
        pyprob.observe(pd.Normal(x, 1.0), name="y")
        self.runs += 1


def write_files(model, folder, count, per_file, *, prune=True, inflate=False):
    folder.mkdir(exist_ok=True)
    pyprob.seed(count)
    dataset = OnlineDataset(model, None, pyprob.PriorInflation(int(inflate)))
    dataset.save_dataset(str(folder), count, per_file, prune_traces=prune)
    return folder


@contextmanager
def closing_files():
    """pyprob leaves its files open, and their threads would keep Python from exiting."""
    try:
        yield
    finally:
        while OfflineDatasetFile.cache:
            OfflineDatasetFile.cache.popitem()[1].close()


def read_files(folder):
    with closing_files():
        dataset = pyprob.nn.OfflineDataset(str(folder))
        return [dataset[index] for index in range(len(dataset))]


def sort_files(source, destination, per_file, **options):
    with closing_files():
        pyprob.nn.OfflineDataset(str(source)).save_sorted(str(destination), per_file, **options)
    return destination


_RENAMED = {"mean_non_truncated": "loc", "stddev_non_truncated": "scale"}
_PARAMETERS = (
    "loc scale low high rate concentration concentration0 concentration1 total_count probs"
)


def assert_same_distribution(ours, theirs):
    """Every parameter that pyprob shows is there, bit for bit."""
    compared = 0
    for name in (*_PARAMETERS.split(), *_RENAMED):
        if hasattr(theirs, name) and not (
            type(ours).__name__ == "Beta" and name in ("low", "high")
        ):
            found = getattr(ours, _RENAMED.get(name, name))
            assert torch.equal(found, getattr(theirs, name).expand_as(found)), name
            compared += 1
    assert compared
    if isinstance(theirs, pd.Mixture):
        for pair in zip(ours.components, theirs.distributions, strict=True):
            assert_same_distribution(*pair)


def assert_same_trace(ours, theirs):
    for mine, other in zip(ours.variables_controlled, theirs.variables_controlled, strict=True):
        assert mine.address == other.address
        torch.testing.assert_close(mine.value, other.value, rtol=0, atol=0)
        assert_same_distribution(mine.distribution, other.distribution)
    for name, other in theirs.named_variables.items():
        if name != "penalty":
            value = [variable.value for variable in ours.variables if variable.name == name][-1]
            assert_same_value(value, other.value)


def assert_same_value(ours, theirs):
    if isinstance(theirs, torch.Tensor | np.ndarray):
        assert (type(ours), ours.dtype, ours.shape) == (type(theirs), theirs.dtype, theirs.shape)
        assert ours.tolist() == theirs.tolist()
    else:
        assert ours == theirs
