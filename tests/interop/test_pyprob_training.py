import runpy

import pyprob
import pytest
import torch
from pyprob import distributions as pd

import tracestore as ts
from tests.interop.pyprob_models import Branching, Zoo, closing_files, sort_files, write_files
from tests.support import ROOT
from tracestore.interop.pyprob import learn_inference_network

SMALL = {
    "observe_embeddings": {"y": {"dim": 8}},
    "batch_size": 8,
    "lstm_dim": 16,
    "proposal_mixture_components": 2,
}
NETWORKS = pytest.mark.parametrize("network", list(pyprob.InferenceNetwork), ids=lambda n: n.name)


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    """The same traces in the same order, in pyprob's files and in a dataset."""
    folder = tmp_path_factory.mktemp("twins")
    raw = write_files(Branching(), folder / "raw", 32, 32)
    ts.import_dataset(sort_files(raw, folder / "old", 40), folder / "new")
    return folder / "old", folder / "new"


@pytest.fixture(scope="module")
def held_out(tmp_path_factory):
    """Other traces than those of `twins`, in the same two forms."""
    folder = tmp_path_factory.mktemp("held_out")
    raw = write_files(Branching(), folder / "raw", 16, 16)
    ts.import_dataset(sort_files(raw, folder / "old", 40), folder / "new")
    return folder / "old", folder / "new"


def test_a_validation_set_that_shares_traces_is_refused(twins):
    for validation in twins[1], ts.OfflineDataset(twins[1])[:8]:
        with pytest.raises(ValueError, match="validation set .* shares traces"):
            learn_inference_network(Branching(), twins[1], 8, dataset_valid=validation, **SMALL)


@NETWORKS
def test_losses_and_weights_equal_those_from_pyprobs_files(twins, held_out, network):
    old, new = twins
    theirs, ours = Branching(), Branching()
    options = {**SMALL, "inference_network": network, "valid_every": 40}
    options["observe_embeddings"] = {"y": {"dim": 8}, "rough": {"dim": 4}}
    pyprob.seed(0)
    with closing_files():
        theirs.learn_inference_network(
            48, dataset_dir=str(old), dataset_valid_dir=str(held_out[0]), **options
        )
    pyprob.seed(0)
    learn_inference_network(ours, new, 48, dataset_valid=held_out[1], **options)
    theirs, ours = theirs._inference_network, ours._inference_network
    assert len(ours._history_train_loss) == 6
    assert ours._history_train_loss == theirs._history_train_loss
    assert ours._history_valid_loss == theirs._history_valid_loss != []
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert pyprob.model.OfflineDataset is pyprob.nn.OfflineDataset


class Mean(pyprob.Model):
    def forward(self):
        mean = pyprob.sample(pd.Normal(0.0, 1.0))
        pyprob.observe(pd.Normal(mean, 0.3), name="y")
        return mean


@NETWORKS
@pytest.mark.filterwarnings("error:Using prior")
def test_the_trained_network_serves_the_posterior(tmp_path, network):
    model = Mean()
    dataset = ts.save_dataset(model, tmp_path / "data", 512, seed=0)
    pyprob.seed(0)
    # A smaller network at a higher rate learns nothing on some seeds.
    options = {"observe_embeddings": {"y": {"dim": 32}}, "lstm_dim": 32, "batch_size": 16}
    options = {**SMALL, **options, "learning_rate_init": 0.003, "inference_network": network}
    learn_inference_network(model, dataset, 2560, **options)
    engine = pyprob.InferenceEngine.IMPORTANCE_SAMPLING_WITH_INFERENCE_NETWORK
    guided = model.posterior_results(150, inference_engine=engine, observe={"y": 1.2})
    assert float(guided.mean) == pytest.approx(1.2 / 1.09, rel=0.2)
    proposed = torch.stack(guided.get_values())
    assert (proposed - 1.2 / 1.09).abs().median() < 0.65  # From the prior it is 1.1.


class Sometimes(pyprob.Model):
    def forward(self):
        if pyprob.sample(pd.Bernoulli(0.5), control=False):
            pyprob.sample(pd.Normal(0.0, 1.0))
        pyprob.observe(pd.Normal(0.0, 1.0), name="y")


def test_traces_with_nothing_to_learn_are_left_out(tmp_path, caplog):
    model = Sometimes()
    dataset = ts.save_dataset(model, tmp_path / "data", 16, seed=0)
    options = {**SMALL, "pre_generate_layers": True, "dataloader_offline_num_workers": 1}
    learn_inference_network(model, dataset, 16, **options)
    assert model._inference_network._total_train_traces >= 16
    assert f"leaving out {len(dataset.filter(length=0))} traces" in caplog.text
    with pytest.raises(ts.TraceStoreError, match="no trace with a controlled choice"):
        learn_inference_network(model, dataset.filter(length=0), 16, **SMALL)


def test_mistakes_are_named(twins, tmp_path):
    with pytest.raises(ts.DatasetNotFoundError, match="tracestore import"):
        learn_inference_network(Branching(), twins[0], 8)
    with pytest.raises(TypeError, match="pass dataset_valid in place of dataset_valid_dir"):
        learn_inference_network(Branching(), twins[1], 8, dataset_valid_dir=twins[1])
    with pytest.raises(TypeError, match="must be a pyprob.Model"):
        learn_inference_network(twins[1], Branching(), 8)
    with pytest.raises(ts.TraceStoreError, match="can't propose for the Beta at 'beta__Beta__1'"):
        learn_inference_network(Zoo(), ts.save_dataset(Zoo(), tmp_path / "zoo", 1), 8, **SMALL)
    assert pyprob.model.OfflineDataset is pyprob.nn.OfflineDataset


def test_the_example(capsys):
    runpy.run_path(str(ROOT / "examples" / "from_pyprob.py"), run_name="__main__")
    *_, count, posterior = capsys.readouterr().out.splitlines()
    assert count == "Trained on 600 traces, 100 of them imported"
    assert float(posterior.split()[2].rstrip(",")) == pytest.approx(1.2, rel=0.2)


def test_a_dataset_of_another_model_is_refused(raw_path):
    with pytest.raises(ts.TraceStoreError, match="shares no address with the model: it has 'k'"):
        learn_inference_network(Branching(), raw_path, 8, **SMALL)
