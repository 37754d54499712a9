"""Seeds and unfinished jobs of release 801e6dc."""

import shutil
from pathlib import Path

import pytest

import tracestore as ts
from tests.format.seeded_models import MODELS
from tests.jobs.rig import content


def resume(name, tmp_path, **options):
    path = shutil.copytree(Path(__file__).with_name("seeds") / name, tmp_path / name)
    stored = content(ts.OfflineDataset(path, allow_incomplete=True))
    resumed = content(ts.save_dataset(MODELS[name](), path, 8, 4, seed=1, **options))
    assert len(stored) == 4 and len(resumed) == 8 and resumed[:4] == stored
    return resumed


@pytest.mark.parametrize("workers", [1, 2])
def test_a_seed_gives_the_same_traces_and_ids(tmp_path, workers):
    anew = ts.save_dataset(MODELS["private"](), tmp_path / "anew", 8, 4, seed=1, workers=workers)
    assert resume("private", tmp_path, workers=workers) == content(anew)


def test_a_job_whose_generator_was_not_seeded_resumes_without_repeating_it(tmp_path):
    resume("slotted", tmp_path)
    assert len(ts.OfflineDataset(tmp_path / "slotted").stack("u")["u"].unique()) == 16
