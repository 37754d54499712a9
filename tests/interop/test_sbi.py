import logging

import pytest
import torch
from sbi.inference import FMPE, MNLE, NLE, NPE, NPE_B, NRE, Simformer
from sbi.neural_nets import MAFConfig, MDNConfig
from sbi.neural_nets.embedding_nets import PermutationInvariantEmbedding
from sbi.utils import BoxUniform
from torch.distributions import Independent, MultivariateNormal, Normal
from torch.utils.data import default_collate

import tracestore as ts
from tracestore.interop.sbi import simulations, train

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # sbi has much advice for toy runs.

# With noise of 0.5 the posterior is Normal(0.8 x, 0.447).
PRIOR = MultivariateNormal(torch.zeros(2), torch.eye(2))
NARROW = MultivariateNormal(torch.tensor([1.5, -1.5]), 0.3 * torch.eye(2))
OBSERVED = torch.tensor([1.0, -1.0])
QUICK = {"max_num_epochs": 12, "learning_rate": 3e-3}
# Flow matching's loss is noisy, and at the quick rate its mean wanders by 0.2.
STEADY = {"max_num_epochs": 25, "learning_rate": 3e-4}
BRIEF = {"max_num_epochs": 1}


@pytest.fixture(autouse=True)
def small_pilot(tmp_path, monkeypatch):
    """No test can pass by training on the pilot alone. sbi writes logs where it runs."""
    monkeypatch.setattr(simulations, "_PILOT_ROWS", 20)
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def write(path, theta, x, **more):
    with ts.TraceWriter(path) as writer:
        writer.add_arrays({"theta": theta}, {"x": x}, **more)
    return ts.OfflineDataset(path)


def simulate(path, count, proposal=PRIOR, **more):
    theta = proposal.sample((count,))
    theta = theta[theta[:, 0].argsort()]  # A sweep, which must be shuffled.
    weights = PRIOR.log_prob(theta) - proposal.log_prob(theta)
    x = theta + 0.5 * torch.randn(count, 2)
    return write(path, theta, x, log_importance_weights=weights, **more)


def make(kind=NPE, estimator=None, prior=PRIOR):
    if kind in (NPE, NLE):
        estimator = estimator or MDNConfig(num_components=1, hidden_features=16)
    return kind(prior, *([estimator] if estimator else []), show_progress_bars=False)


def assert_true_posterior(trainer):
    posterior = trainer.build_posterior().set_default_x(OBSERVED)
    if isinstance(trainer, NLE | NRE):  # MCMC would take a minute.
        grid = torch.cartesian_prod(*[torch.linspace(-3, 3, 60)] * 2)
        draws = grid[posterior.potential(grid).softmax(0).multinomial(2000, True)]
    else:
        draws = posterior.sample((500,), show_progress_bars=False)
    assert draws.mean(0).tolist() == pytest.approx([0.8, -0.8], rel=0.3)
    assert draws.std(0).tolist() == pytest.approx([0.447] * 2, rel=0.3)


def epoch(trainer, *arguments):
    """theta, x and the prior mask of one epoch, for training and for validation."""
    return [[*map(torch.cat, zip(*loader))] for loader in trainer.get_dataloaders(*arguments)]


@pytest.mark.parametrize("kind", [NPE, NLE, NRE, FMPE])
def test_a_trainer_learns_the_true_posterior(kind):
    trainer = make(kind)
    estimator = train(trainer, simulate("d", 4000), **(STEADY if kind is FMPE else QUICK))
    assert isinstance(estimator, torch.nn.Module)
    assert len(trainer.get_simulations()[0]) == 20
    assert_true_posterior(trainer)


def test_a_second_round_corrects_for_its_proposal():
    trainer = make()
    train(trainer, simulate("d", 500, tags={"round": torch.full([500], 1)}), **QUICK)
    both = simulate("d", 4000, NARROW, tags={"round": torch.full([4000], 2)})
    with pytest.raises(ValueError, match="several rounds"):
        train(trainer, both, proposal=NARROW)
    train(trainer, both.filter(where={"round": lambda r: r == 2}), proposal=NARROW, **QUICK)
    assert_true_posterior(trainer)

    masks = torch.stack([mask for _, _, mask in trainer.get_dataloaders()[0]])
    assert masks.float().mean() == pytest.approx(1 / 9, abs=0.02)
    assert masks.any(1).all() and not masks.all(1).any()
    assert not epoch(trainer, 1)[0][2].any()


def test_stored_rounds_and_tensors_mix():
    trainer, numbers = make(NLE), torch.arange(300.0)[:, None].expand(-1, 2)
    trainer.append_simulations(numbers[:100], numbers[:100])
    train(trainer, write("d", numbers[100:200], numbers[100:200]), from_round=1, **BRIEF)
    trainer.append_simulations(numbers[200:], numbers[200:], from_round=2)
    training, validation = epoch(trainer, 0, 1)
    theta, x, mask = map(torch.cat, zip(training, validation))
    assert sorted(theta[:, 0].tolist()) == list(range(300))
    assert torch.equal(theta, x) and torch.equal(mask[:, 0], theta[:, 0] < 100)


def test_validation_keeps_its_traces_when_the_dataset_grows_or_was_split_before():
    def validation(dataset):
        trainer = make()
        train(trainer, dataset, validation_fraction=0.2, **BRIEF)
        return set(epoch(trainer, 0, 1, 0.2)[1][0][:, 0].tolist())

    first = validation(simulate("d", 500))
    assert 60 < len(first) < 140
    grown = simulate("d", 100)
    assert first < validation(grown)
    assert len(validation(grown.split([0.8, 0.2], stable=True)[0])) > 50


def test_training_resumes_on_the_dataset_after_saving():
    trainer, dataset = make(), simulate("d", 1000)
    train(trainer, dataset, **BRIEF)
    trainer.save("trainer.pt")
    loaded = NPE.load("trainer.pt")
    train(loaded, ts.OfflineDataset("d"), resume_training=True, max_num_epochs=2)
    loaded.train(resume_training=True, max_num_epochs=3)
    # Releases of sbi differ in whether they train for one epoch more than max_num_epochs.
    assert loaded.epoch == trainer.epoch + 2 == len(loaded.summary["training_loss"])
    steps = {int(state["step"]) for state in loaded.optimizer.state.values()}
    assert steps == {4 * loaded.epoch}  # About 900 simulations in batches of 200, not the pilot.
    assert sum(len(side[0]) for side in epoch(loaded, 0, 1)) == 1000
    with pytest.raises(ValueError, match="samples changed"):
        train(loaded, simulate("other", 1000), resume_training=True)


def test_a_seed_repeats_the_training():
    dataset, losses = simulate("d", 500), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        trainer = make()
        train(trainer, dataset, max_num_epochs=1)
        losses.append(trainer.summary["training_loss"])
    assert losses[0] == losses[1] != losses[2]


def test_workers_read_the_same_batches_and_slurm_shards_nothing(monkeypatch):
    trainer = make()
    train(trainer, simulate("d", 500), **BRIEF)
    torch.manual_seed(1)
    alone = epoch(trainer, 0, 50)[0][0]
    for name, value in {"SLURM_PROCID": "1", "SLURM_NTASKS": "2", "SLURM_STEP_ID": "0"}.items():
        monkeypatch.setenv(name, value)
    torch.manual_seed(1)
    assert torch.equal(epoch(trainer, 0, 50, 0.1, False, {"num_workers": 1})[0][0], alone)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_collate_fn_gets_what_sbi_would_give_it(workers):
    def given(run):
        calls = set()

        def collate(rows):
            columns = tuple((each.shape, each.dtype) for each in rows[0])
            calls.add((type(rows), len(rows), type(rows[0]), columns))
            return default_collate(rows)

        run({"collate_fn": collate}, training_batch_size=20, validation_fraction=0.5, **BRIEF)
        return calls

    def in_memory(loading, **options):
        trainer = make().append_simulations(*dataset.stack(["theta", "x"]).values())
        trainer.train(dataloader_kwargs=loading, **options)

    def stored(loading, **options):
        train(make(), dataset, dataloader_kwargs={**loading, "num_workers": workers}, **options)

    dataset = simulate("d", 100)
    assert given(stored) == given(in_memory) != set()


def test_a_trainer_learns_and_validates_on_what_its_collate_fn_returns():
    def add_noise(rows):
        theta, x, mask = default_collate(rows)
        return theta, x + 0.5 * torch.randn_like(x), mask

    trainer, theta = make(), PRIOR.sample((4000,))
    train(trainer, write("d", theta, theta), dataloader_kwargs={"collate_fn": add_noise}, **QUICK)
    assert_true_posterior(trainer)
    # The true posterior's entropy is 1.23. Validation without the noise would give about 0.45.
    assert trainer.summary["validation_loss"][-1] == pytest.approx(1.23, abs=0.3)


def test_z_scores_are_those_of_all_the_training_data():
    theta = PRIOR.sample((2000,))
    x = torch.stack([theta[:, 0].exp() ** 2, torch.zeros(2000), torch.full([2000], 7.0)], 1)
    x[::200, 1], x[1, 0] = 50, torch.nan  # Seldom anything but zero.
    trainer = make()
    scaling = train(trainer, write("d", theta, x), **BRIEF).embedding_net[0]
    scores = scaling(epoch(trainer, 0, 1)[0][1])
    assert scores.mean(0).tolist() == pytest.approx([0, 0, 0], abs=1e-4)
    assert scores.std(0).tolist() == pytest.approx([1, 1, 0], abs=1e-4)


def test_categories_reach_a_mixed_estimator_unscaled():
    theta = PRIOR.sample((300,))
    x = torch.stack([theta[:, 0], (theta[:, 1] > 0).float()], 1)
    estimator = train(make(MNLE), write("d", theta, x), **BRIEF)
    assert estimator.log_prob(x[None], theta).isfinite().all()


def test_several_addresses_are_joined_as_float32():
    def model():
        a = ts.sample("a", Normal(0.0, 1.0))
        b = ts.sample("b", Normal(torch.zeros(1, dtype=torch.float64), 1.0))
        ts.observe("sign", None, (a + b > 0).long()[0])

    trainer, dataset = make(), ts.save_dataset(model, "d", 200, seed=0)
    train(trainer, dataset, theta=["a", "b"], x="sign", **BRIEF)
    theta, x, _ = epoch(trainer)[0]
    assert theta.dtype == x.dtype == torch.float32
    assert torch.equal(x, (theta.sum(1, keepdim=True) > 0).float())


@pytest.fixture
def with_invalid():
    theta = PRIOR.sample((500,))
    x = theta.double()
    x[:100, 0], x[100:130, 1], x[130:140] = torch.nan, torch.inf, 1e300
    return write("d", theta, x)


@pytest.mark.parametrize("kind", [NPE, FMPE])
def test_invalid_simulations_are_excluded_and_counted(kind, with_invalid, caplog):
    trainer = make(kind)
    with caplog.at_level(logging.WARNING):
        train(trainer, with_invalid, **BRIEF)
    assert "100 NaN simulations and 40 Inf simulations" in caplog.text
    x = torch.cat([side[1] for side in epoch(trainer, 0, 1)])
    assert len(x) == 360 and x.isfinite().all()


@pytest.mark.parametrize(("kind", "options"), [(NLE, {}), (NRE, {}), (NPE, {"proposal": NARROW})])
def test_invalid_simulations_are_refused_where_excluding_them_biases(kind, options, with_invalid):
    trainer = make(kind)
    with pytest.raises(ValueError, match="100 NaN .* does not allow invalid"):
        train(trainer, with_invalid, **options)
    train(trainer, with_invalid, exclude_invalid_x=True, **options, **BRIEF)
    assert sum(len(side[1]) for side in epoch(trainer, 0, 1)) == 360


def padded(path, proposal, padding=torch.nan, every=2):
    """Three trials in each simulation, of which some have padding in place of the last."""
    theta = proposal.sample((200,))
    x = theta[:, None] + 0.5 * torch.randn(200, 3, 2)
    x[::every, 2] = padding
    return write(path, theta, x)


def trainer_for_trials():
    embedding = PermutationInvariantEmbedding(torch.nn.Linear(2, 4), 4, num_hiddens=8, output_dim=4)
    return make(estimator=MAFConfig(num_transforms=1, embedding_net=embedding))


@pytest.mark.parametrize("every", [1, 2, 200])  # With 200 the pilot has no padding.
def test_nan_padding_is_kept_in_every_round_if_the_embedding_accepts_it(every, caplog):
    trainer = trainer_for_trials()
    with caplog.at_level(logging.WARNING):
        train(trainer, padded("first", PRIOR, every=every), exclude_invalid_x=False, **BRIEF)
        train(trainer, padded("second", NARROW, every=every), proposal=NARROW, **BRIEF)
    assert "NaN" not in caplog.text
    x = torch.cat([side[1] for side in epoch(trainer, 0, 1)])
    assert (len(x), x.isnan().any((1, 2)).sum()) == (400, 400 // every)
    assert torch.tensor(trainer.summary["validation_loss"]).isfinite().all()


def test_only_nan_is_padding_and_only_for_a_posteriors_embedding():
    with pytest.raises(ValueError, match="100 Inf .* does not allow invalid"):
        train(trainer_for_trials(), padded("inf", NARROW, torch.inf), proposal=NARROW)
    embedding = PermutationInvariantEmbedding(torch.nn.Linear(2, 4), 4)  # NLE gives it theta.
    with pytest.raises(ValueError, match="100 NaN .* does not allow invalid"):
        train(make(NLE, MAFConfig(embedding_net=embedding)), padded("nan", PRIOR))
    with pytest.raises(ValueError, match="no simulation is valid.*exclude_invalid_x=False"):
        train(trainer_for_trials(), padded("all", PRIOR, every=1))


@pytest.mark.parametrize("kind", [NPE, FMPE])
def test_draws_from_a_proposal_are_not_taken_for_the_priors(kind):
    simulate("d", 5000)
    with pytest.raises(ValueError, match="non-zero log_importance_weights.*proposal="):
        train(make(kind), simulate("d", 1, NARROW))


@pytest.mark.parametrize("kind", [NLE, NRE])
def test_likelihoods_are_learned_from_any_proposal_for_theta(kind):
    trainer = make(kind)
    train(trainer, simulate("d", 4000, MultivariateNormal(OBSERVED, torch.eye(2))), **QUICK)
    assert_true_posterior(trainer)


@pytest.mark.parametrize("wrong", [PRIOR, MultivariateNormal(OBSERVED, torch.eye(2))])
def test_the_wrong_proposal_is_refused(wrong):
    with pytest.raises(ValueError, match="aren't those of theta drawn from this proposal"):
        train(make(), simulate("d", 200, NARROW), proposal=wrong)


def test_a_proposal_may_reach_outside_the_prior():
    box, proposal = (
        BoxUniform(-torch.ones(2), torch.ones(2)),
        MultivariateNormal(OBSERVED, 0.3 * torch.eye(2)),
    )

    def model():
        ts.observe("x", Normal(ts.sample("theta", box), 0.5))

    second = ts.save_dataset(model, "d", 200, seed=0, proposal={"theta": proposal})
    train(make(prior=box), second, proposal=proposal, **BRIEF)
    both = write("d", box.sample((50,)), torch.zeros(50, 2))
    with pytest.raises(ValueError, match="several rounds"):
        train(make(prior=box), both, proposal=proposal)


def test_inflation_is_accepted_of_theta_but_not_of_the_simulators_own_choices():
    prior, inflated = (Independent(Normal(torch.zeros(2), scale), 1) for scale in (1.0, 3.0))

    def model(noisy):
        theta = ts.sample("theta", prior)
        ts.observe("x", Normal(theta + (ts.sample("noise", prior) if noisy else 0), 0.5))

    plain, noisy = (
        ts.save_dataset(model, f"d{each}", 100, args=(each,), seed=0, prior_inflation=True)
        for each in (False, True)
    )
    train(make(prior=prior), plain, proposal=inflated, **BRIEF)
    with pytest.raises(ValueError, match="'noise', which is no part of theta"):
        train(make(NLE, prior=prior), noisy)
    for kind in (NPE, NLE):
        with pytest.raises(ValueError, match="other choices than theta"):
            train(make(kind, prior=prior), noisy, proposal=inflated)


def test_bad_input_is_named_and_leaves_the_trainer_usable():
    trainer, dataset = make(estimator=MAFConfig()), simulate("d", 100)
    with pytest.raises(KeyError, match="'y'"):
        train(trainer, dataset, x="y")
    with pytest.raises(TypeError, match="OfflineDataset, not a str"):
        train(trainer, "d")
    with pytest.raises(ValueError, match="empty"):
        train(trainer, dataset.filter(length=9))
    with pytest.raises(ValueError, match="no simulation is valid"):
        train(trainer, write("nan", torch.ones(5, 2), torch.full([5], torch.nan)))
    write("ragged", torch.ones(4096, 2), torch.ones(4096, 2))
    with pytest.raises(ts.NotStackableError, match="one shape|differs between traces"):
        train(trainer, write("ragged", torch.ones(5, 2), torch.ones(5, 3)))
    with pytest.raises(TypeError, match="not a Simformer"):
        train(Simformer(), dataset)
    with pytest.raises(NotImplementedError, match="NPE_B"):
        train(make(NPE_B), dataset, proposal=NARROW)
    with pytest.raises(TypeError, match="epochs"):
        train(trainer, dataset, epochs=3)
    train(trainer, dataset, **BRIEF)
    assert sum(len(side[0]) for side in epoch(trainer, 0, 1)) == 100


BOX = BoxUniform(-torch.ones(2), torch.ones(2))


def in_a_box(n=None):
    prior = BOX if n is None else BoxUniform(-torch.ones(n, 2), torch.ones(n, 2))
    ts.observe("x", Normal(ts.sample("theta", prior), 0.5))


@pytest.mark.parametrize("estimator", [None, MAFConfig(num_transforms=2)])
def test_a_posterior_is_a_proposal(estimator):
    trainer = make(estimator=estimator, prior=BOX)
    train(trainer, ts.save_dataset(in_a_box, "first", 400, seed=0, vectorize=400), **BRIEF)
    posterior = trainer.build_posterior()

    def save(path, count, **options):
        return ts.save_dataset(in_a_box, path, count, seed=1, proposal=proposal, **options)

    proposal = {"theta": posterior}
    with pytest.raises(ValueError, match="set_default_x"):
        save("second", 1)
    posterior.set_default_x(OBSERVED)
    second = save("second", 4000, vectorize=2000)
    theta, weights = second.stack("theta")["theta"], second.__getitems__(range(4000))
    weights = weights.log_importance_weights.exp()
    assert weights.mean() == pytest.approx(1, abs=0.1)  # Weighted, they are draws of the prior.
    assert (weights @ theta.double() ** 2 / 4000).tolist() == pytest.approx([1 / 3] * 2, abs=0.05)

    save("single", 3)
    posterior.log_prob(theta)  # It keeps an estimate, which is no part of the job.
    assert len(save("single", 5)) == 5
    train(trainer, second, proposal=posterior, **BRIEF)
    proposal = {"theta": trainer.build_posterior().set_default_x(OBSERVED)}
    with pytest.raises(ts.JobConflictError, match="proposal"):
        save("single", 7)
    proposal = {"theta": trainer.build_posterior(sample_with="mcmc")}
    with pytest.raises(TypeError, match="MCMCPosterior.*add_arrays"):
        save("other", 1)
