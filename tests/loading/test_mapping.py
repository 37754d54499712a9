import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.distributions import Normal

import tracestore as ts
from tests.jobs.rig import files, stamps
from tests.support import branching, by_id, imaging, shelves
from tracestore.loading.held_out import hold_out, require_held_out

RNG = np.random.default_rng()


def noise(batch):
    count = len(batch)
    return {"a": torch.randn(count).double(), "b": np.random.rand(count), "c": RNG.random(count)}


def scaled(factor, failing_from=400):
    def function(batch):
        if len(batch) > 16 and batch.indices[0] >= failing_from:
            raise RuntimeError("out of luck")
        return {"y": batch["y"] * factor + torch.randn(len(batch))}

    return function


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    path = tmp_path_factory.mktemp("images")
    return ts.save_dataset(imaging, path, 90, 40, seed=0, prune=False, prior_inflation=True)


def ragged(batch):
    return [torch.ones(300 * k) if k else None for k in batch["k"].tolist()]


@pytest.mark.parametrize(
    "function",
    [
        lambda batch: {},
        lambda batch: {"image": None, "energy": batch["image"].sum((1, 2))},
        lambda batch: {"image": batch["image"][:, :2, :2], "y": batch["noise"].double().numpy()},
        lambda batch: {"noise": None, "image": None, "y": None},
        lambda batch: {"twice": 2 * batch["image"], "high": batch["y"] > 0, "noise": None},
        lambda batch: {"image": ragged(batch), "new": ragged(batch), "none": batch["noise"][:, :0]},
    ],
)
def test_only_the_given_observations_change(images, tmp_path, cli, function):
    mapped = ts.map_dataset(function, images, tmp_path)
    assert len(mapped) == 90 and cli("verify", tmp_path).status == 0
    for old, new in zip(images, mapped):
        variables = {variable.address: variable for variable in old.variables}
        for key, values in function(ts.collate([old])).items():
            if values is None or values[0] is None:
                variables.pop(key, None)
            else:
                variables[key] = ts.Variable(key, values[0], kind="observed")
        assert old.log_importance_weight
        assert new == ts.Trace(variables.values(), old.log_importance_weight, id=old.id)


def test_an_observation_is_found_by_its_name_and_keeps_its_address(tmp_path):
    with ts.TraceWriter(tmp_path / "raw") as writer:
        for n in range(6):
            writer.add(ts.Trace([ts.Variable(f"f+{n % 2}", float(n), kind="observed", name="y")]))
    mapped = ts.map_dataset(lambda b: {"y": -b["y"]}, tmp_path / "raw", tmp_path / "mapped")
    assert [(t.variable("y").address, t["y"]) for t in mapped[:2]] == [("f+0", 0), ("f+1", -1)]


def test_noise_depends_on_the_seed_alone_and_never_repeats(raw_path, tmp_path):
    first = ts.map_dataset(noise, raw_path, tmp_path / "first", seed=1)
    ts.map_dataset(noise, raw_path, tmp_path / "workers", seed=1, workers=2)
    with ThreadPoolExecutor(2) as executor:
        ts.map_dataset(noise, raw_path, tmp_path / "threads", seed=1, executor=executor)
    assert files(tmp_path / "first") == files(tmp_path / "workers") == files(tmp_path / "threads")
    assert len(shelves(tmp_path / "first")) > 2

    raw = ts.OfflineDataset(raw_path)
    others = [(raw, 2), (first, 1), (raw[:30], 1), (raw[30:60], 1), (raw, None), (raw, None)]
    maps = [ts.map_dataset(noise, s, tmp_path / str(n), seed=k) for n, (s, k) in enumerate(others)]
    draws = torch.cat([v for each in (first, *maps) for v in each.stack(["a", "b", "c"]).values()])
    assert len(draws.unique()) == len(draws)


def test_noise_from_the_system_is_allowed_and_resumes(raw_path, tmp_path):
    def function(batch):
        return {"a": np.random.default_rng().random(len(batch))}

    ts.map_dataset(function, raw_path, tmp_path, workers=2)
    shelves(tmp_path)[1].unlink()
    assert len(ts.map_dataset(function, raw_path, tmp_path).stack("a")["a"].unique()) == 400


def test_a_fixed_random_projection_and_a_late_setup_are_allowed(raw_path, tmp_path):
    layer = torch.nn.LazyLinear(3)

    def function(batch):
        y, weights = batch["y"][:, None], np.random.default_rng(0).normal(size=(1, 4))
        return {"a": y.numpy() @ weights, "b": layer(y)}

    values = ts.map_dataset(function, raw_path, tmp_path, workers=2).stack(["y", "b"])
    assert torch.allclose(values["b"], layer(values["y"][:, None]), atol=1e-6)


def test_noise_that_is_drawn_in_an_order_that_depends_on_the_batch_is_allowed(raw_path, tmp_path):
    def function(batch):
        grouped, k = batch["y"], batch["k"]
        for value in k.unique():
            grouped[k == value] += torch.randn(int((k == value).sum()))
        counts = torch.poisson(100 * batch["y"].sigmoid())
        return {"grouped": grouped, "counts": counts + 0.01 * torch.randn(len(batch))}

    for start in range(4):
        part = ts.OfflineDataset(raw_path)[start : 3 * start + 8]
        assert len(ts.map_dataset(function, part, tmp_path / str(start), seed=0)) == len(part)


SOBOL = torch.quasirandom.SobolEngine(1)


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda b: b["y"], TypeError, "dict of observations"),
        (lambda b: {"y": b["y"].sum()}, ValueError, "a row for each"),
        (lambda b: {"y": [1.0]}, ValueError, "a row for each"),
        (lambda b: {"y": ["text"] * len(b)}, ts.UnstorableError, "observed 'y'"),
        (lambda b: {"z": b["y"]}, ValueError, "'controlled'"),
        (lambda b: {"total": None}, ValueError, "'tag'"),
        (lambda b: {"why": None}, KeyError, "there are 'y'"),
        (lambda b: {"y": b["y"] - b["y"].mean()}, ValueError, "depends on the batch"),
        (lambda b: {"y": b["y"] - b["y"].mean() + torch.rand(len(b))}, ValueError, "depends"),
        (lambda b: {"y": b["y"].std() * torch.randn(len(b))}, ValueError, "depends on the batch"),
        (lambda b: {"y": b["y"] + np.random.normal()}, ValueError, "the same noise"),
        (lambda b: {"y": b["y"][:, None] * torch.rand(5)}, ValueError, "the same noise"),
        (lambda b: {"y": np.random.default_rng(0).random(len(b))}, ValueError, "fixed seed"),
        (lambda b: {"y": torch.rand(len(b), generator=torch.manual_seed(0))}, ValueError, "fixed"),
        (lambda b: {"y": SOBOL.draw(len(b))}, ts.SimulatorError, "no seed sets"),
    ],
)
def test_a_wrong_function_is_refused_at_once(raw_path, tmp_path, function, error, message):
    with pytest.raises(error, match=message):
        ts.map_dataset(function, raw_path, tmp_path)
    assert not files(tmp_path)


def test_an_interrupted_map_resumes_only_as_the_same_map(raw_path, tmp_path):
    path, raw = tmp_path / "mapped", ts.OfflineDataset(raw_path)
    with pytest.raises(RuntimeError, match="out of luck"):
        ts.map_dataset(scaled(2, failing_from=200), raw, path, seed=5)
    with pytest.raises(ts.IncompleteDatasetError, match="map job"):
        ts.OfflineDataset(path)
    before = stamps(path)

    def rare_edit(batch):
        return {"y": scaled(2)(batch)["y"] + torch.as_tensor(batch.indices == 150)}

    for function, source, seed, message in [
        (scaled(2.001), raw, 5, "another 'y'"),
        (rare_edit, raw, 5, "another 'y'"),
        (lambda batch: scaled(2)(batch) | {"more": batch["k"]}, raw, 5, "another 'more'"),
        (scaled(2), raw, 6, "seed is 5 there and 6 here"),
        (scaled(2), raw[1:], 5, "other traces"),
        (scaled(2), raw[np.arange(400)[::-1]], 5, "other traces"),
    ]:
        with pytest.raises(ts.JobConflictError, match=message):
            ts.map_dataset(function, source, path, seed=seed)
    resumed = ts.map_dataset(scaled(2), raw_path, path)
    assert before and before.items() < stamps(path).items()
    assert list(resumed) == list(ts.map_dataset(scaled(2), raw, tmp_path / "whole", seed=5))


def test_a_change_that_the_code_does_not_show_is_refused_too(raw_path, tmp_path):
    weights = torch.zeros(2000)

    def function(batch):
        return {"y": batch["y"] + weights[-1]}

    ts.map_dataset(function, raw_path, tmp_path)
    weights[-1] = 1
    with pytest.raises(ts.JobConflictError, match="another 'y'"):
        ts.map_dataset(function, raw_path, tmp_path)


def test_a_map_that_stored_nothing_gives_way_to_another_function(raw_path, tmp_path):
    with pytest.raises(RuntimeError):
        ts.map_dataset(scaled(2, failing_from=0), raw_path, tmp_path)
    assert ts.map_dataset(noise, raw_path, tmp_path).history[-1]["function"].endswith("noise()")


def test_batches_shrink_where_the_results_are_large(raw_path, tmp_path):
    sizes = []

    def function(batch):
        sizes.append(len(batch))
        return {"image": torch.zeros(len(batch), 512, 512)}

    mapped = ts.map_dataset(function, ts.OfflineDataset(raw_path)[:50], tmp_path)
    assert max(sizes) <= 16 and mapped[49]["image"].shape == (512, 512)


@pytest.mark.parametrize("function", [noise, scaled(2)])
def test_a_mapped_dataset_is_known_to_hold_its_sources_traces(raw_path, tmp_path, function):
    raw = ts.OfflineDataset(raw_path)
    mapped = ts.map_dataset(function, raw, tmp_path / "mapped", seed=0)
    for made in (mapped, ts.sort_dataset(mapped, tmp_path / "sorted")):
        assert by_id(made.split([0.7, 0.3])[1]).keys() == by_id(raw.split([0.7, 0.3])[1]).keys()
        assert by_id(hold_out(made)[1]).keys() == by_id(hold_out(raw)[1]).keys()
        require_held_out(made.split([0.7, 0.3])[0], raw.split([0.7, 0.3])[1])
        for training in (raw[200:201], ts.OnlineDataset(branching, 10, seed=0)):
            with pytest.raises(ValueError, match="shares traces"):
                require_held_out(training, made)
        with pytest.raises(ValueError, match="share traces"):
            ts.TraceStream([raw, made], batch_size=8)
        with pytest.raises(ts.JobConflictError, match="two versions"):
            ts.sort_dataset([raw[7:8], made], tmp_path / "no", drop_duplicates=True)
        with pytest.raises(ts.JobConflictError, match=r"two versions|comes twice"):
            ts.sort_dataset([raw, made], tmp_path / "no", memory_limit=65536)
    assert len(ts.sort_dataset([raw[:100], mapped[100:]], tmp_path / "both")) == 400
    for name in ("mapped", "sorted"):
        refused = pytest.raises(ts.JobConflictError, match="went through a map")
        with refused, ts.TraceWriter(tmp_path / name) as writer:
            writer.add_arrays({"z": torch.randn(3)})
        with pytest.raises(ts.JobConflictError, match="went through a map"):
            ts.save_dataset(branching, tmp_path / name, 10, seed=1)
    shutil.copytree(raw_path, tmp_path / "mapped", dirs_exist_ok=True)
    with pytest.raises(ts.CorruptDatasetError, match="was mapped into"):
        ts.OfflineDataset(tmp_path / "mapped")


def test_an_imported_copy_of_a_map_is_known_by_its_ids(raw_path, tmp_path):
    raw = ts.OfflineDataset(raw_path)
    mapped = ts.map_dataset(scaled(2), raw[:20], tmp_path / "mapped")
    ts.export_dataset(mapped, tmp_path / "shards", format="webdataset")
    imported = ts.import_dataset(tmp_path / "shards", tmp_path / "imported")
    require_held_out(raw[20:], imported)
    with pytest.raises(ValueError, match="shares traces"):
        require_held_out(raw[19:], imported)


def test_a_map_needs_a_folder_of_its_own(raw_path, sorted_path):
    with pytest.raises(ValueError, match="is a source"):
        ts.map_dataset(noise, raw_path, raw_path)
    with pytest.raises(ts.JobConflictError, match="already holds a dataset"):
        ts.map_dataset(noise, raw_path, sorted_path)


def test_failures_and_metadata_are_passed_on(tmp_path):
    def flaky():
        assert ts.sample("z", Normal(0.0, 1.0)) < 1

    raw = ts.save_dataset(flaky, tmp_path / "raw", 30, seed=0, max_failures=50, metadata={"a": 1})
    mapped = ts.map_dataset(noise, raw, tmp_path / "mapped")
    assert mapped.failures == raw.failures != () and mapped.metadata == {"a": 1}
