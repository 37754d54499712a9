import multiprocessing
import warnings
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
import torch.distributions as td
from sbi.utils import BoxUniform, MultipleIndependent, process_prior
from sbi.utils.user_input_checks_utils import OneDimPriorWrapper, PytorchReturnTypeWrapper

import tracestore as ts
from tests.support import python

ONE, TWO = torch.ones(1), torch.ones(2)


def processed(prior):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return process_prior(prior)[0]


PRIORS = {
    "box": BoxUniform(-TWO, torch.tensor([1.0, 3.0])),
    "multiple": MultipleIndependent(
        [td.Gamma(2 * ONE, ONE), BoxUniform(-TWO, TWO), td.MultivariateNormal(TWO, torch.eye(2))]
    ),
    "with a discrete part": MultipleIndependent([td.Binomial(5, ONE / 3), td.Beta(2 * ONE, ONE)]),
    "with a batch of one": MultipleIndependent(
        [td.Normal(ONE, ONE), td.MultivariateNormal(TWO[None], torch.eye(2))]
    ),
    "with a simplex": MultipleIndependent([td.Dirichlet(2 * TWO), td.Normal(ONE, ONE)]),
    "processed list": processed([td.Uniform(0 * ONE, ONE), td.LogNormal(ONE, ONE)]),
    "processed uniform": processed(td.Uniform(0 * ONE, ONE)),
    "processed double": processed(td.Normal(ONE.double(), 2.0)),
    "cast": PytorchReturnTypeWrapper(td.MultivariateNormal(TWO.double(), torch.eye(2).double())),
    "one dimension": OneDimPriorWrapper(td.Exponential(2 * ONE)),
    "within torch's": td.TransformedDistribution(BoxUniform(-TWO, TWO), [td.ExpTransform()]),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("way", ["sample", "add_arrays"])
@pytest.mark.parametrize("name", PRIORS)
def test_a_prior_comes_back_with_its_parameters(tmp_path, name, way):
    prior = PRIORS[name]
    if way == "sample":
        ts.save_dataset(lambda: ts.sample("theta", prior), tmp_path, 4, seed=0)
    else:
        with ts.TraceWriter(tmp_path) as writer:
            writer.add_arrays({"theta": prior.sample((4,))}, distributions={"theta": prior})
    batch = ts.OfflineDataset(tmp_path).__getitems__(range(4))
    [sub] = batch.sub_batches
    values, batched = sub["theta"], sub.distribution("theta")
    expected = prior.log_prob(values)
    torch.testing.assert_close(batched.log_prob(values).float(), expected)
    assert batched.sample((3,)).shape == (3, *values.shape)
    alone = batch.traces[0].variable("theta").distribution
    torch.testing.assert_close(alone.log_prob(values).float(), expected)


def test_a_joined_prior_has_the_moments_and_support_of_its_parts():
    prior = PRIORS["multiple"]
    stored = ts.Variable("theta", prior.sample(), prior).distribution
    assert torch.equal(stored.mean, prior.mean) and torch.equal(stored.variance, prior.variance)
    points = torch.tensor([[1.0, 0, 0, -9, 9], [-1.0, 0, 0, 0, 0], [1.0, 0, 2, 0, 0]])
    assert stored.support.check(points).tolist() == [True, False, False]
    assert stored.support.check(td.biject_to(stored.support)(points)).all()
    assert stored.expand([3]).log_prob(points[0].expand(3, -1)).shape == (3,)


def test_a_part_without_a_codec_is_named():
    class Tilted(td.Normal):
        pass

    prior = MultipleIndependent([td.Normal(ONE, ONE), Tilted(ONE, ONE)])
    with pytest.warns(UserWarning, match="MultipleIndependent with Tilted at 'theta' has no codec"):
        ts.record(lambda: ts.sample("theta", prior))


def test_a_fresh_worker_stores_priors_that_are_read_without_sbi(tmp_path):
    box, multiple = PRIORS["box"], PRIORS["multiple"]

    def model():
        ts.sample("box", box)
        ts.sample("multiple", multiple)

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        trace = ts.save_dataset(model, tmp_path, 2, seed=0, executor=pool)[0]
    reader = (
        "import sys, tracestore as ts\n"
        "sys.modules['sbi'] = None\n"
        "for each in ts.OfflineDataset(sys.argv[1])[0].variables:\n"
        "    print(each.family, float(each.distribution.log_prob(each.value)))"
    )
    families, scores = zip(*map(str.split, python("-c", reader, tmp_path).stdout.splitlines()))
    assert families == ("Independent", "sbi.MultipleIndependent")
    expected = [float(box.log_prob(trace["box"])), float(multiple.log_prob(trace["multiple"]))]
    assert list(map(float, scores)) == pytest.approx(expected)
