"""Work that release d918748 left in progress goes on as it would have under that release."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import tracestore as ts
from tests.format import make_work
from tracestore.inference import InferenceNetwork, train

ROOT = Path(__file__).with_name("work")
EXPECTED = json.loads((ROOT / "expected.json").read_text())


def copied(name, tmp_path):
    return shutil.copytree(ROOT / name, tmp_path / name)


@pytest.mark.parametrize("name", make_work.JOBS)
def test_an_unfinished_job_is_finished_and_its_seed_extended(name, tmp_path):
    path = copied(name, tmp_path)
    stored = list(ts.OfflineDataset(path, allow_incomplete=True))
    for count in (12, 18):
        model, options = make_work.job(name, ROOT)
        dataset = ts.save_dataset(model, path, count, 6, seed=1, **options)
    assert list(dataset[:6]) == stored
    for found, expected in zip(make_work.numbers(dataset), EXPECTED["jobs"][name], strict=True):
        assert found[0] == expected[0]
        assert found[1] == pytest.approx(expected[1], abs=1e-3)
        assert found[2].keys() == expected[2].keys()
        for address in found[2].keys() - ({"y"} if name == "spawning" else set()):
            assert found[2][address] == pytest.approx(expected[2][address], abs=1e-3)


def test_an_unfinished_sort_is_finished(tmp_path):
    dataset = ts.sort_dataset(ROOT / "traces", copied("sort", tmp_path), num_files=2)
    assert list(dataset) == list(ts.sort_dataset(ROOT / "traces", tmp_path / "anew"))


def test_the_network_gives_its_recorded_log_probabilities():
    batch = ts.collate(ts.OfflineDataset(ROOT / "traces")[:10])
    scores = InferenceNetwork.load(ROOT / "network.pt").log_prob(batch)
    torch.testing.assert_close(scores, torch.tensor(EXPECTED["log_probs"]), atol=1e-3, rtol=0)


def test_the_checkpoint_resumes_with_the_recorded_losses(tmp_path):
    dataset, checkpoint = ts.OfflineDataset(ROOT / "traces"), tmp_path / "checkpoint.pt"
    shutil.copy(ROOT / "checkpoint.pt", checkpoint)
    network = InferenceNetwork(dataset, width=8)
    history = train(network, dataset, checkpoint=checkpoint, **make_work.TRAINING)
    losses = [entry.training for entry in history]
    assert losses[:10] == EXPECTED["losses"][:10]  # These were read, and the others computed.
    assert losses == pytest.approx(EXPECTED["losses"], rel=0.005)


@pytest.mark.parametrize("name", make_work.LOADERS)
def test_a_loader_finishes_its_epoch_with_the_recorded_batches(name):
    loader, saved = make_work.loader(name, ROOT), EXPECTED["loaders"][name]
    loader.load_state_dict(saved["state"])
    assert saved["rest"] and make_work.indices(loader) == saved["rest"]
