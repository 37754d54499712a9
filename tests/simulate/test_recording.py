import enum
import itertools
import math
import random

import numpy as np
import pytest
import torch
from torch.distributions import Bernoulli, Categorical, Independent, Normal, Uniform

import tracestore as ts
from tracestore.simulate.randomness import seeding
from tracestore.simulate.randomness.seeding import borrowed_streams


def everything():
    x = ts.sample("x", Normal(0.0, 1.0))
    noise = ts.sample("noise", Uniform(1.0, 2.0), control=False)
    ts.observe("y", Normal(x, noise))
    ts.observe("given", Normal(x, 1.0), 0.5)
    ts.tag("label", "text")
    return x, {"noise": noise}


def test_outside_a_recording_the_statements_only_draw():
    assert ts.sample("x", Normal(5.0, 1e-9)) == pytest.approx(5)
    assert ts.observe("y", Normal(5.0, 1e-9)) == pytest.approx(5)
    assert ts.observe("y", Normal(5.0, 1.0), 3) == 3
    assert ts.tag("anything", len) is len


def test_pruning_keeps_choices_with_distributions_observed_values_and_tags():
    trace = ts.record(everything)
    kept = [(v.address, v.kind, v.family) for v in trace.variables]
    assert kept == [
        ("x", "controlled", "Normal"),
        ("y", "observed", None),
        ("given", "observed", None),
        ("label", "tag", None),
    ]
    assert (trace["given"], trace.result, trace.variable("x").log_prob) == (0.5, None, None)


def test_an_unpruned_trace_keeps_the_rest_and_has_the_same_structure(tmp_path):
    [pruned] = ts.save_dataset(everything, tmp_path / "pruned", 1, seed=0)
    [full] = ts.save_dataset(everything, tmp_path / "full", 1, seed=0, prune=False)
    assert (full.structure_hash, full.id, full["y"]) == (
        pruned.structure_hash,
        pruned.id,
        pruned["y"],
    )
    assert full.result == (full["x"], {"noise": full["noise"]})
    assert full.length_controlled == 1
    assert full.variable("y").distribution.scale == full["noise"]
    for key in ("x", "noise", "y", "given"):
        variable = full.variable(key)
        assert variable.log_prob == variable.distribution.log_prob(variable.value)


def test_repeats_all_survive_and_no_name_can_imitate_one():
    names = ["".join(parts) for parts in itertools.product(["z", "#", "2", ""], repeat=3)] * 3
    trace = ts.record(lambda: [ts.tag(name, n) for n, name in enumerate(names)])
    assert [trace[variable.address] for variable in trace.variables] == list(range(len(names)))
    trace = ts.record(lambda: [ts.tag(name, 0) for name in ("z", "z", "z#2", "z")])
    assert [variable.address for variable in trace.variables] == ["z", "z#2", "z##2", "z#3"]


def test_a_key_is_an_address_or_else_a_unique_name():
    names = {"a": "once", "b": "twice", "c": "twice", "d": "a"}
    trace = ts.Trace(ts.Variable(a, n, name=names[a]) for n, a in enumerate(names))
    for holder in (trace, ts.collate([trace]), ts.collate([trace]).sub_batches[0]):
        assert (int(holder["a"]), int(holder["once"]), int(holder["c"])) == (0, 0, 2)
        with pytest.raises(KeyError, match="more than once.*'b', 'c'"):
            holder["twice"]
        with pytest.raises(KeyError, match="no address or name 'e'.*'a', 'b'"):
            holder["e"]


def test_the_structure_is_addresses_families_dtypes_and_shapes_in_order():
    def structure(*choices):
        return ts.record(lambda: [ts.sample(*choice) for choice in choices]).structure_hash

    a, b = ("a", Normal(0.0, 1.0)), ("b", Categorical(torch.ones(3)))
    different = [
        structure(a, b),
        structure(b, a),
        structure(a),
        structure(),
        structure(("c", a[1]), b),
        structure(("a", Uniform(0.0, 1.0)), b),
        structure(("a", Normal(torch.zeros(1), 1.0)), b),
        structure(("a", Normal(torch.zeros(()).double(), 1.0)), b),
        structure(a, ("b", Categorical(torch.ones(4)))),
    ]
    assert len(set(different)) == len(different)
    assert structure(("a", Normal(3.0, 2.0)), b) == different[0]


def test_8192_structures_of_length_1000_have_8192_hashes():
    zero = torch.zeros(())
    shared = [ts.Variable(f"shared {n}", zero) for n in range(987)]
    forks = [[ts.Variable(f"{side} {n}", zero) for side in "lr"] for n in range(13)]
    hashes = {ts.Trace([*shared, *path]).structure_hash for path in itertools.product(*forks)}
    assert len(hashes) == 8192


@pytest.mark.parametrize(
    "prior",
    [
        Normal(0.5, 2.0),
        Normal(torch.tensor(0.5).double(), 2.0),
        Normal(torch.zeros(1), 2.0),
        Normal(float("nan"), 2.0, validate_args=False),
        torch.distributions.Gamma(0.5, 2.0),
        torch.distributions.StudentT(3.0),
        torch.distributions.Poisson(3.0),
    ],
    ids=repr,
)
def test_a_recorded_choice_equals_one_built_by_hand(prior):
    values = []
    trace = ts.record(lambda: values.extend(ts.sample("a#", prior) for _ in range(2)))
    addresses = ("a##", "a###2")
    built = [ts.Variable(a, value, prior, name="a#") for a, value in zip(addresses, values)]
    assert list(trace.variables) == built


def test_a_member_of_a_text_enum_is_its_value():
    member = enum.Enum("Names", {"A": "a"}, type=str).A
    trace = ts.record(lambda: [ts.sample(member, Normal(0.0, 1.0)) for _ in range(2)])
    assert repr([(v.address, v.name) for v in trace.variables]) == "[('a', 'a'), ('a#2', 'a')]"


def test_mistaken_statements_say_what_is_expected():
    with pytest.raises(TypeError, match="a name and then a distribution"):
        ts.sample(Normal(0.0, 1.0), "x")
    with pytest.raises(TypeError, match="a name and then a distribution, not a Tensor"):
        ts.observe("y", torch.ones(1))
    with pytest.raises(TypeError, match="must be a plain function"):
        ts.record(lambda: (yield))
    with pytest.raises(ValueError, match="'x' occurs more than once"):
        ts.Trace([ts.Variable("x", 1), ts.Variable("x", 2)])


def test_inflation_widens_and_stores_the_true_prior_with_its_weight():
    def model():
        ts.sample("k", Categorical(torch.tensor([0.9, 0.1, 0.0])))
        ts.sample("v", Independent(Normal(torch.ones(2), 2.0), 1))
        ts.sample("coin", Bernoulli(0.9))

    batch = ts.OnlineDataset(model, 1500, seed=0, prior_inflation=True).__getitems__(range(1500))
    [sub] = batch.sub_batches
    assert torch.bincount(sub["k"], minlength=3).tolist() == pytest.approx([750, 750, 0], rel=0.1)
    assert (sub["v"].std(), sub["coin"].mean()) == pytest.approx((6, 0.9), rel=0.05)
    prior = sub.distribution("k").log_prob(sub["k"]) + sub.distribution("v").log_prob(sub["v"])
    proposal = math.log(0.5) + Normal(1.0, 6.0).log_prob(sub["v"]).sum(1)
    torch.testing.assert_close(batch.log_importance_weights.float(), prior - proposal)


def test_inflation_leaves_alone_a_subclass_that_draws_in_its_own_way():
    class Folded(Normal):
        def sample(self, sample_shape=()):
            return super().sample(sample_shape).abs()

    with pytest.warns(UserWarning, match="no codec"):
        trace = ts.record(
            lambda: ts.sample("x", Folded(torch.zeros(50), 1.0)), prior_inflation=True
        )
    assert trace["x"].min() > 0 and trace.log_importance_weight == 0


def test_an_observation_outside_the_support_is_kept_without_a_score():
    trace = ts.record(lambda: ts.observe("y", Uniform(0.0, 1.0), 2.0), prune=False)
    assert (trace["y"], trace.variable("y").log_prob) == (2, None)


def test_weights_recover_the_exact_posterior_under_inflation(tmp_path):
    prior, means, seen = torch.tensor([0.8, 0.2]), torch.tensor([0.0, 2.0]), torch.tensor(1.5)

    def model():
        k = ts.sample("k", Categorical(prior))
        ts.observe("y", Normal(ts.sample("x", Normal(means[k], 1.0)), 1.0))

    dataset = ts.save_dataset(model, tmp_path, 4000, seed=0, prior_inflation=True)
    batch = dataset.__getitems__(range(4000))
    likelihood = Normal(batch["x"], 1.0).log_prob(seen)
    weights = (batch.log_importance_weights + likelihood).softmax(0)
    exact = (prior.log() + Normal(means, 2**0.5).log_prob(seen)).softmax(0)
    k, x = batch["k"].double(), batch["x"].double()
    assert abs(weights @ k - exact[1]) < 0.03
    assert abs(weights @ x - exact @ (means + seen) / 2) < 0.06
    assert abs(likelihood.softmax(0) @ k.float() - exact[1]) > 0.1


def test_torch_draws_from_the_whole_state_that_is_written():
    """numpy's Mersenne Twister, given the same 624 words, must give the same numbers."""
    with borrowed_streams() as streams:
        streams.select(1, 2)
        twister = np.random.MT19937()
        key = streams._start((1, 2), np.random.PCG64())[2].numpy().view(np.uint64)[3:627]
        twister.state = {"bit_generator": "MT19937", "state": {"key": key, "pos": 624}}
        expected = (twister.random_raw(700) & 0xFFFFFF) / 2**24
        assert [torch.rand(()).item() for _ in range(700)] == expected.tolist()


def test_every_key_has_streams_of_its_own_whatever_was_drawn_before():
    def draws(streams, *key):
        streams.select(*key)
        return torch.randn(()).item(), np.random.randn(), random.gauss(0, 1)

    keys = [(5, 0), (5 + 2**32, 0), (1, 0), (0, 1), (1, 0, 0)]
    with borrowed_streams() as streams:
        first = [draws(streams, *key) for key in keys]
        assert [draws(streams, *key) for key in reversed(keys)] == first[::-1]
    assert len({number for each in first for number in each}) == 15


def test_a_torch_with_another_generator_layout_is_refused(monkeypatch):
    monkeypatch.setattr(seeding, "_HEAD_SLOTS", 4)
    seeding._state_template.cache_clear()
    with pytest.raises(RuntimeError, match="lays out the state of its generator"):
        ts.OnlineDataset(lambda: ts.sample("x", Normal(0.0, 1.0)), 1)[0]
