import inspect

import numpy as np
import pytest
import torch
import torch.distributions as td
from torch.distributions import transforms as tt

import tracestore as ts
from tracestore.trace.distributions.codecs import restore_distribution


def real(*shape):
    return torch.randn(shape)


def positive(*shape):
    return torch.rand(shape) + 0.5


def unit(*shape):
    return torch.rand(shape) * 0.8 + 0.1


def definite(*shape):
    factor = real(*shape, 3, 3)
    return factor @ factor.mT + torch.eye(3)


def transformed(transform, *shape, base=None):
    return td.TransformedDistribution(base or td.Normal(real(*shape), positive(*shape)), transform)


# Each takes a batch shape, and gives other parameters every time.
FAMILIES = {
    "Bernoulli": lambda *s: td.Bernoulli(unit(*s)),
    "Bernoulli logits": lambda *s: td.Bernoulli(logits=real(*s)),
    "Beta": lambda *s: td.Beta(positive(*s), positive(*s)),
    "Binomial": lambda *s: td.Binomial(int(torch.randint(1, 9, ())), unit(*s)),
    "Categorical": lambda *s: td.Categorical(positive(*s, 5)),
    "Categorical logits": lambda *s: td.Categorical(logits=real(*s, 5)),
    "Cauchy": lambda *s: td.Cauchy(real(*s), positive(*s)),
    "Chi2": lambda *s: td.Chi2(positive(*s)),
    "ContinuousBernoulli": lambda *s: td.ContinuousBernoulli(unit(*s), lims=(0.45, 0.55)),
    "Dirichlet": lambda *s: td.Dirichlet(positive(*s, 3)),
    "Exponential": lambda *s: td.Exponential(positive(*s)),
    "FisherSnedecor": lambda *s: td.FisherSnedecor(positive(*s) + 2, positive(*s) + 2),
    "Gamma": lambda *s: td.Gamma(positive(*s), positive(*s)),
    "GeneralizedPareto": lambda *s: td.GeneralizedPareto(real(*s), positive(*s), unit(*s)),
    "Geometric": lambda *s: td.Geometric(unit(*s)),
    "Geometric logits": lambda *s: td.Geometric(logits=real(*s)),
    "Gumbel": lambda *s: td.Gumbel(real(*s), positive(*s)),
    "HalfCauchy": lambda *s: td.HalfCauchy(positive(*s)),
    "HalfNormal": lambda *s: td.HalfNormal(positive(*s)),
    "Independent": lambda *s: td.Independent(td.Normal(real(*s, 2, 3), 1.0), 2),
    "InverseGamma": lambda *s: td.InverseGamma(positive(*s), positive(*s)),
    "Kumaraswamy": lambda *s: td.Kumaraswamy(positive(*s), positive(*s)),
    "LKJCholesky": lambda *s: td.LKJCholesky(3, positive(*s)),
    "Laplace": lambda *s: td.Laplace(real(*s), positive(*s)),
    "LogNormal": lambda *s: td.LogNormal(real(*s), positive(*s)),
    "LogisticNormal": lambda *s: td.LogisticNormal(real(*s, 3), positive(*s, 3)),
    "LogisticNormal scalar": lambda *s: td.LogisticNormal(real(), positive()),
    "LowRankMultivariateNormal": lambda *s: td.LowRankMultivariateNormal(
        real(*s, 3), real(3, 2), positive(3)
    ),
    "MixtureSameFamily": lambda *s: td.MixtureSameFamily(
        td.Categorical(positive(*s, 4)), td.Normal(real(*s, 4), positive(*s, 4))
    ),
    "MixtureSameFamily of vectors": lambda *s: td.MixtureSameFamily(
        td.Categorical(positive(*s, 4)), td.Independent(td.Normal(real(*s, 4, 2), 1.0), 1)
    ),
    "Multinomial": lambda *s: td.Multinomial(6, positive(*s, 3)),
    "MultivariateNormal": lambda *s: td.MultivariateNormal(real(*s, 3), definite()),
    "MultivariateNormal precision": lambda *s: td.MultivariateNormal(
        real(3), precision_matrix=definite(*s)
    ),
    "NegativeBinomial": lambda *s: td.NegativeBinomial(positive(*s) * 4, unit(*s)),
    "Normal": lambda *s: td.Normal(real(*s), positive(*s)),
    "Normal double": lambda *s: td.Normal(real(*s).double(), positive(*s).double()),
    "Normal expanded": lambda *s: td.Normal(real(), 2.0).expand((*s, 2)),
    "OneHotCategorical": lambda *s: td.OneHotCategorical(positive(*s, 3)),
    "OneHotCategoricalStraightThrough": lambda *s: td.OneHotCategoricalStraightThrough(
        logits=real(*s, 3)
    ),
    "Pareto": lambda *s: td.Pareto(positive(*s), positive(*s)),
    "Poisson": lambda *s: td.Poisson(positive(*s) * 3),
    "RelaxedBernoulli": lambda *s: td.RelaxedBernoulli(positive(), unit(*s)),
    "RelaxedOneHotCategorical": lambda *s: td.RelaxedOneHotCategorical(positive(), positive(*s, 3)),
    "RelaxedOneHotCategorical fixed": lambda *s: td.RelaxedOneHotCategorical(
        torch.tensor(0.7), logits=real(*s, 3)
    ),
    "StudentT": lambda *s: td.StudentT(positive(*s) + 1, real(*s), positive(*s)),
    "Uniform": lambda *s: td.Uniform(-positive(*s), positive(*s)),
    "VonMises": lambda *s: td.VonMises(real(*s), positive(*s)),
    "Weibull": lambda *s: td.Weibull(positive(*s), positive(*s)),
    "Wishart": lambda *s: td.Wishart(positive(*s) + 6, definite(*s)),
    "TransformedDistribution of none": lambda *s: transformed([], *s),
    "Affine of numbers": lambda *s: transformed(
        tt.AffineTransform(float(real()), float(positive()) / 3), *s
    ),
    "Affine of tensors": lambda *s: transformed(
        tt.AffineTransform(real(), positive(3), event_dim=1), *s, 3
    ),
    "Affine of numbers over an event": lambda *s: transformed(
        tt.AffineTransform(0.0, float(positive()) + 1, event_dim=1), *s, 3
    ),
    "Exp then Power": lambda *s: transformed(
        [tt.ExpTransform(), tt.PowerTransform(positive())], *s
    ),
    "Sigmoid": lambda *s: transformed(tt.SigmoidTransform(), *s),
    "Softplus": lambda *s: transformed(tt.SoftplusTransform(), *s),
    "Tanh": lambda *s: transformed(tt.TanhTransform(), base=td.Normal(real(*s) / 4, 0.3)),
    "StickBreaking": lambda *s: transformed(tt.StickBreakingTransform(), *s, 3),
    "CorrCholesky": lambda *s: transformed(
        tt.CorrCholeskyTransform(), base=td.Normal(real(*s, 3) / 4, 0.3)
    ),
    "Reshape": lambda *s: transformed(tt.ReshapeTransform((2, 3), (6,)), *s, 2, 3),
    "Compose": lambda *s: transformed(
        [tt.ComposeTransform([tt.AffineTransform(real(), 2.0), tt.ExpTransform()])], *s
    ),
    "Inverse": lambda *s: transformed(
        [tt.ExpTransform().inv, tt.AffineTransform(real(), positive()).inv],
        base=td.Gamma(positive(*s), 1.0),
    ),
    "IndependentTransform": lambda *s: transformed(
        tt.IndependentTransform(tt.AffineTransform(real(), positive()), 1), *s, 3
    ),
    "Cat": lambda *s: transformed(
        tt.CatTransform([tt.ExpTransform(), tt.AffineTransform(real(), 2.0)], len(s), [1, 2]), *s, 3
    ),
    "Stack": lambda *s: transformed(
        tt.StackTransform([tt.ExpTransform(), tt.AffineTransform(real(), 2.0)], len(s)), *s, 2
    ),
    "CumulativeDistribution": lambda *s: transformed(
        tt.CumulativeDistributionTransform(td.Normal(real(), 5.0)), *s
    ),
}


def test_the_table_has_every_family_of_torch():
    public = {
        name
        for name, value in vars(td).items()
        if inspect.isclass(value) and issubclass(value, td.Distribution)
    }
    assert public - {name.split()[0] for name in FAMILIES} == {"Distribution", "ExponentialFamily"}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """Three traces with every family in two shapes, and the distributions that they came from."""
    originals = []

    def model():
        originals.append({})
        for name, make in FAMILIES.items():
            for shape in ((), (2,)):
                originals[-1][name, shape] = distribution = make(*shape)
                ts.sample(f"{name}{shape}", distribution)

    return ts.save_dataset(model, tmp_path_factory.mktemp("families"), 3, seed=0), originals


@pytest.mark.parametrize("shape", [(), (2,)])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_comes_back_with_an_equal_log_prob(stored, name, shape):
    dataset, originals = stored
    address, batch = f"{name}{shape}", dataset.__getitems__([0, 1, 2])
    expected = []
    for trace, own in zip(batch.traces, originals):
        variable, original = trace.variable(address), own[name, shape]
        expected.append(original.log_prob(variable.value))
        assert type(variable.distribution) is type(original)
        # Bit for bit, but for a matrix that was shared by a batch and is now one for each.
        rounding = 1e-6 if name == "LowRankMultivariateNormal" else 0
        restored = variable.distribution.log_prob(variable.value)
        torch.testing.assert_close(restored, expected[-1], rtol=rounding, atol=0)
    [sub] = batch.sub_batches
    batched = sub.distribution(address)
    torch.testing.assert_close(batched.log_prob(sub[address]), torch.stack(expected))
    assert batched.sample().shape == sub[address].shape


@pytest.mark.parametrize(
    "transform", ["Abs", "Softmax", "LowerCholesky", "PositiveDefinite"], ids=str
)
def test_a_transform_without_a_density_comes_back(transform):
    family = getattr(tt, f"{transform}Transform")
    original = transformed(family(), 2, 2)
    restored = ts.Variable("x", original.sample(), original).distribution
    assert [type(each) for each in restored.transforms] == [family]


def test_a_stack_keeps_the_sign_of_its_dimension_on_which_torch_bases_the_event():
    original = transformed(tt.StackTransform([tt.ExpTransform(), tt.SigmoidTransform()], -1), 2)
    variable = ts.Variable("x", original.sample(), original)
    assert torch.equal(
        variable.distribution.log_prob(variable.value), original.log_prob(variable.value)
    )


def test_looking_at_a_derived_parameter_does_not_change_the_structure():
    def model(look):
        for family in (td.Categorical, td.Bernoulli, td.Geometric):
            distribution = family(torch.tensor([0.25, 0.75]))
            if look:
                distribution.logits  # noqa: B018
            ts.sample("x", distribution)

    assert len({ts.record(model, args=(look,)).structure_hash for look in (False, True)}) == 1


def test_one_distribution_scores_many_observed_values(tmp_path):
    def model():
        mean = ts.sample("mean", td.Normal(0.0, 1.0))
        ts.observe("y", td.Normal(mean, 1.0), torch.randn(5))

    batch = ts.save_dataset(model, tmp_path, 5, seed=0, prune=False).__getitems__(range(5))
    [sub] = batch.sub_batches
    recorded = torch.stack([trace.variable("y").log_prob for trace in batch.traces])
    torch.testing.assert_close(sub.distribution("y").log_prob(sub["y"]), recorded)


def test_a_distribution_wider_than_its_value_is_not_batched_across_traces():
    def model():
        ts.observe("y", td.Normal(real(3), 1.0), 0.5)

    [sub] = ts.collate(ts.record(model, prune=False) for _ in range(3)).sub_batches
    with pytest.raises(ts.NotStackableError, match="more dimensions than its value"):
        sub.distribution("y")


@pytest.mark.parametrize("dim", [1, 2 * 10**9])
def test_a_setting_that_no_instance_could_have_is_refused(dim):
    fields = (("dim", ("constant", str(dim))), ("concentration", ("tensor", "float32", ())))
    with pytest.raises(ts.CorruptDatasetError, match="LKJCholesky"):
        restore_distribution(("family", "LKJCholesky", fields), np.ones((1, 4), np.uint8), None)


def shifted_family():
    class Shifted(td.Distribution):
        def __init__(self, base, shift, label="plain"):
            self.base, self.shift, self.label = base, shift, label
            super().__init__(base.batch_shape, validate_args=False)

        def sample(self, sample_shape=()):
            return self.base.sample(sample_shape) + self.shift

        def log_prob(self, value):
            return self.base.log_prob(value - self.shift)

    return Shifted


def test_a_users_codec_reaches_workers_and_batches(tmp_path):
    family = shifted_family()
    ts.register_codec(family, ["base", "shift", "label"], name="test.Shifted")

    def model():
        shift = ts.sample("shift", td.Normal(0.0, 1.0))
        ts.sample("x", family(td.Exponential(2.0), shift, "mine"))

    dataset = ts.save_dataset(model, tmp_path, 8, 4, seed=0, workers=2)
    [sub] = dataset.__getitems__(range(8)).sub_batches
    restored = sub.distribution("x")
    assert (restored.label, dataset.addresses["x"].family) == ("mine", "test.Shifted")
    expected = td.Exponential(2.0).log_prob(sub["x"] - sub["shift"])
    torch.testing.assert_close(restored.log_prob(sub["x"]), expected)


def test_a_built_in_name_cannot_be_taken():
    with pytest.raises(ValueError, match="built-in"):
        ts.register_codec(shifted_family(), ["shift"], name="Normal")


@pytest.mark.parametrize("workers", [1, 2])
def test_an_unknown_family_keeps_its_name_and_values_with_one_warning(tmp_path, workers):
    family = shifted_family()

    def model():
        ts.tag("copy", ts.sample("x", family(td.Normal(0.0, 1.0), 1.0)))
        ts.sample("again", family(td.Normal(0.0, 1.0), 1.0))

    with pytest.warns(UserWarning, match="Shifted at '.*' has no codec") as caught:
        dataset = ts.save_dataset(model, tmp_path, 8, 2, seed=0, workers=workers)
    assert len(caught) == 1
    [sub] = dataset.__getitems__(range(8)).sub_batches
    assert torch.equal(sub["x"], sub["copy"])
    assert dataset[0].variable("x").family == dataset.addresses["x"].family == "Shifted"
    with pytest.raises(ts.UnknownFamilyError, match="'x'.*Shifted.*register_codec"):
        sub.distribution("x")
    with pytest.raises(ts.UnknownFamilyError, match="'x'.*Shifted.*register_codec"):
        dataset[0].variable("x").distribution  # noqa: B018


def test_a_subclass_is_not_mistaken_for_its_parent():
    class Tilted(td.Normal):
        pass

    with pytest.warns(UserWarning, match="Independent with Tilted"):
        ts.record(lambda: ts.sample("x", td.Independent(Tilted(torch.zeros(2), 1.0), 1)))
