import importlib
import pickle

import numpy as np
import pytest
import torch

import tracestore as ts

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:keras")


@pytest.fixture
def bf(monkeypatch):
    """Importing BayesFlow turns autograd off, which no other test may see."""
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    with torch.no_grad():
        importlib.import_module("tracestore.interop.bayesflow")
        importlib.import_module("keras").utils.set_random_seed(0)
        yield importlib.import_module("bayesflow")


def batches(*arguments, **options):
    from tracestore.interop.bayesflow import Dataset

    return Dataset(*arguments, **options)


def write(path, lengths, count, proposal=None):
    """mu is Normal(0, 1), and x has so many draws from Normal(mu, 1)."""
    prior = torch.distributions.Normal(0.0, 1.0)
    with ts.TraceWriter(path) as writer:
        for length in lengths:
            mu = (proposal or prior).sample((count,)).sort().values
            writer.add_arrays(
                {"mu": mu},
                {"x": mu[:, None] + torch.randn(count, length)},
                tags={"n": torch.full([count], float(length))},
                log_importance_weights=prior.log_prob(mu) - (proposal or prior).log_prob(mu),
            )
    return ts.OfflineDataset(path)


def approximator(bf, adapter, summary_network=None, steps=150):
    import keras

    subnet = bf.networks.MLP([16], dropout=None)
    scores = {"mean": bf.scoring_rules.MeanScore()}
    made = bf.ScoringRuleApproximator(
        adapter=adapter,
        inference_network=bf.networks.ScoringRuleNetwork(scoring_rules=scores, subnet=subnet),
        summary_network=summary_network,
    )
    rate = keras.optimizers.schedules.CosineDecay(0.02, steps)
    made.compile(optimizer=keras.optimizers.Adam(rate))
    return made


def relative_error(fitted, length):
    """The error of the posterior mean over 200 observations, where the prior's mean scores 1."""
    x = (torch.randn(200, 1) + torch.randn(200, length)).numpy()
    conditions = {"x": x, "n": np.full((200, 1), length, np.float32)}
    found = fitted.estimate(conditions=conditions)["mu"]["mean"].ravel()
    exact = x.sum(1) / (length + 1)
    return np.linalg.norm(found - exact) / np.linalg.norm(exact)


def test_fit_learns_from_observations_of_varying_length(bf, tmp_path):
    adapter = bf.Adapter().as_set("x").rename("x", "summary_variables")
    adapter.rename("mu", "inference_variables").rename("n", "inference_conditions")

    class Mean(bf.networks.SummaryNetwork):
        """A DeepSet needs many more steps to learn this summary reliably."""

        def call(self, x, **options):
            return x.mean(1)

    training, validation = write(tmp_path, [1, 3, 9], 3000).split([0.95, 0.05])
    fitted = approximator(bf, adapter, Mean(), steps=400)
    history = fitted.fit(
        dataset=batches(training, 128, adapter),
        validation_data=batches(validation, 256, adapter),
        epochs=6,
        verbose=0,
    ).history
    assert len(history["val_loss"]) == 6
    assert relative_error(fitted, 1) < 0.3 and relative_error(fitted, 9) < 0.3


def test_draws_from_a_proposal_give_the_posterior_under_the_prior(bf, tmp_path):
    dataset = write(tmp_path, [1], 9000, torch.distributions.Normal(0.5, 2.0))
    adapter = bf.Adapter().rename("mu", "inference_variables").rename("x", "inference_conditions")
    adapter.drop("n")
    fitted = approximator(bf, adapter)
    fitted.fit(dataset=batches(dataset, 256, adapter), epochs=4, verbose=0)
    assert relative_error(fitted, 1) < 0.3  # Without the weights it would be 0.6.


def test_very_uneven_weights_are_refused(bf, tmp_path):
    dataset = write(tmp_path, [1], 1000, torch.distributions.Normal(3.0, 1.0))
    with pytest.raises(ValueError, match="1,000 traces count as"):
        batches(dataset, 64, None)


def test_an_epoch_has_each_trace_once_in_new_company(bf, tmp_path):
    dataset = write(tmp_path, [2, 5], 130)
    source = batches(dataset, 64, None)
    first = list(source)
    source.on_epoch_end()
    second = list(pickle.loads(pickle.dumps(source)))
    everything = sorted(dataset.stack("mu")["mu"].tolist())
    for epoch in (first, second):
        assert sorted(mu for batch in epoch for mu in batch["mu"][:, 0].tolist()) == everything
        assert sorted(len(batch["mu"]) for batch in epoch) == [43] * 4 + [44] * 2
        assert all((batch["n"] == batch["x"].shape[1]).all() for batch in epoch)
        assert all(batch["mu"].std() > 0.6 for batch in epoch)  # They were written in order.
    assert not {batch["mu"].tobytes() for batch in first} & {b["mu"].tobytes() for b in second}
    assert np.array_equal(batches(dataset, 64, None)[0]["x"], first[0]["x"])
    assert not np.array_equal(batches(dataset, 64, None, seed=1)[0]["x"], first[0]["x"])
    with pytest.raises(IndexError):
        source[6]


def test_a_batch_has_the_values_that_stack_whatever_the_choices(bf, raw_path):
    batch = batches(ts.OfflineDataset(raw_path), 100, None)[0]
    assert {key: each.shape for key, each in batch.items()} == dict.fromkeys(
        ["k", "z", "y", "total"], (100, 1)
    )
    assert set(batch["k"][:, 0]) == {0, 1, 2}


def test_bad_input_is_named(bf, raw_path):
    with pytest.raises(TypeError, match="OfflineDataset"):
        batches(raw_path, 8, None)
    with pytest.raises(ValueError, match="batch_size"):
        batches(ts.OfflineDataset(raw_path), 0, None)
    with pytest.raises(ValueError, match="empty"):
        batches(ts.OfflineDataset(raw_path).filter(length=99), 8, None)


def test_fit_refuses_to_validate_on_traces_that_it_trains_on(bf, tmp_path):
    adapter = bf.Adapter().rename("x", "inference_conditions").rename("mu", "inference_variables")
    dataset = write(tmp_path, [1], 40)
    training, validation = (batches(part, 8, adapter) for part in (dataset[:30], dataset[29:]))
    with pytest.raises(ValueError, match="validation set .* shares traces"):
        approximator(bf, adapter).fit(dataset=training, validation_data=validation, verbose=0)
