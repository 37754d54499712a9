import ctypes
import random
import re
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest
import torch
from torch.distributions import Normal

import tracestore as ts
from tests.jobs.rig import content, files, gated, litter, quick, stamps
from tests.support import branching, shelves


def three_generators():
    ts.sample("torch", Normal(0.0, 1.0))
    ts.tag("numpy", np.random.normal())
    ts.tag("python", random.gauss(0, 1))


def flaky(limit=1.0):
    if ts.sample("x", Normal(0.0, 1.0)) > limit:
        raise ArithmeticError(f"diverged at step {random.randrange(10**9)}")


def interrupt(folder, **options):
    """Leaves a job with one of its three shelves, and returns the call that resumes it."""

    def call(**changes):
        job = {"num_traces": 9, "num_traces_per_file": 3, "args": (str(folder),), **options}
        return ts.save_dataset(path=folder / "data", **{"model": gated, **job, **changes})

    (folder / "raise").touch()
    with pytest.raises(ts.SimulatorError, match="licence server"):
        call()
    (folder / "raise").unlink()
    return call


@pytest.mark.parametrize(
    ("count", "size", "expected"), [(25, 10, 3), (1, 10, 1), (10, 10, 1), (3, 1, 3), (101, None, 2)]
)
def test_writes_exactly_the_traces_asked_for(tmp_path, count, size, expected):
    dataset = ts.save_dataset(quick, tmp_path, count, size)
    assert len(dataset) == len({trace.id for trace in dataset}) == count
    assert len(shelves(tmp_path)) == expected
    assert litter(tmp_path) == []


def test_a_seed_gives_the_same_traces_however_the_work_is_done(tmp_path):
    def traces(name, size, **options):
        return content(
            ts.save_dataset(three_generators, tmp_path / name, 23, size, seed=5, **options)
        )

    expected = traces("plain", 23)
    assert expected == content(ts.OnlineDataset(three_generators, 23, seed=5))
    assert traces("small", 4) == expected
    assert traces("two", 4, workers=2) == expected
    assert traces("five", 9, workers=5) == expected
    with ThreadPoolExecutor(3) as threads:
        assert traces("threads", 4, executor=threads) == expected
    with ProcessPoolExecutor(2, get_context("fork")) as processes:
        assert traces("processes", 4, executor=processes) == expected
    for name in ("two", "threads", "processes"):
        assert files(tmp_path / name) == files(tmp_path / "small")


def test_no_generator_repeats_across_traces_or_seeds(tmp_path):
    for seed in (5, 6, 5 + 2**32, 2**80):
        dataset = ts.save_dataset(three_generators, tmp_path, 5, 2, seed=seed)
    for key in ("torch", "numpy", "python"):
        assert len({float(trace[key]) for trace in dataset}) == 20


@pytest.mark.parametrize("model", [three_generators, flaky])
def test_the_callers_generators_are_left_as_they_were(tmp_path, model):
    def start():
        torch.manual_seed(1), np.random.seed(1), random.seed(1)
        np.random.normal(), random.gauss(0, 1)  # Each now holds a spare value.

    def draws():
        return torch.rand(1).item(), np.random.normal(), np.random.rand(), random.gauss(0, 1)

    start()
    expected = draws()
    start()
    try:
        ts.save_dataset(model, tmp_path, 30, 10, seed=0)
    except ts.SimulatorError:
        assert model is flaky
    assert draws() == expected


def test_closures_lambdas_and_local_classes_reach_workers(tmp_path):
    centre = torch.tensor(100.0)

    class Local:
        def __call__(self):
            ts.sample("x", Normal(centre, 1.0))

    for seed, model in enumerate([Local(), lambda: ts.sample("x", Normal(centre, 1.0))]):
        dataset = ts.save_dataset(model, tmp_path, 4, 2, seed=seed, workers=2)
    assert [round(float(trace["x"]), -2) for trace in dataset] == [100] * 8


@pytest.mark.parametrize("handle", [threading.Lock(), ctypes.pointer(ctypes.c_int())])
def test_a_model_that_cannot_be_sent_is_named_and_runs_without_workers(tmp_path, handle):
    def model():
        ts.tag("has a handle", handle is not None)

    with pytest.raises(TypeError, match="can't be sent to workers"):
        ts.save_dataset(model, tmp_path, 4, 2, workers=2)
    assert len(ts.save_dataset(model, tmp_path, 4, 2)) == 4


@pytest.mark.parametrize("workers", [1, 2])
def test_progress_rises_to_the_total_from_what_was_done(tmp_path, workers):
    seen = []
    interrupt(tmp_path)(workers=workers, progress=lambda *both: seen.append(both))
    assert (seen[0], seen[-1]) == ((3, 9), (9, 9))
    assert seen == sorted(seen)


def test_the_same_seed_changes_nothing_and_then_extends(tmp_path):
    ts.save_dataset(quick, tmp_path / "a", 7, 3, seed=0, metadata={"cut": float("nan")})
    before = stamps(tmp_path / "a")
    again = ts.save_dataset(quick, tmp_path / "a", 7, 3, seed=0, metadata={"cut": float("nan")})
    assert len(again) == 7 and stamps(tmp_path / "a") == before
    ts.save_dataset(quick, tmp_path / "a", 12, 4, seed=0)
    extended = ts.save_dataset(quick, tmp_path / "a", 20, seed=0)
    assert content(extended) == content(ts.save_dataset(quick, tmp_path / "b", 20, seed=0))
    assert before.items() <= stamps(tmp_path / "a").items()
    assert litter(tmp_path / "a") == []
    with pytest.raises(ts.JobConflictError, match="already has a job for 20 traces"):
        ts.save_dataset(quick, tmp_path / "a", 15, seed=0)


def test_another_seed_appends_in_order_of_writing(tmp_path):
    first = content(ts.save_dataset(quick, tmp_path, 5, seed=9, metadata={"a": 1, "b": 1}))
    options = {"metadata": {"b": np.float32(2)}, "allow_changed_model": True}
    both = ts.save_dataset(branching, tmp_path, 4, seed=2, **options)
    assert content(both) == first + content(ts.OnlineDataset(branching, 4, seed=2))
    assert both.metadata == {"a": 1, "b": 2}


def test_without_a_seed_no_two_jobs_coincide(tmp_path):
    for name in ("train", "train", "validation"):
        torch.manual_seed(0), np.random.seed(0), random.seed(0)
        ts.save_dataset(quick, tmp_path / name, 5)
    traces = [*ts.OfflineDataset(tmp_path / "train"), *ts.OfflineDataset(tmp_path / "validation")]
    assert len({trace["number"] for trace in traces}) == 15


def test_without_a_seed_an_interrupted_job_is_resumed(tmp_path):
    resume = interrupt(tmp_path)
    before = stamps(tmp_path / "data")
    with pytest.raises(ts.IncompleteDatasetError, match=r"2 of 3 .*\(numbers 1-2\)") as error:
        ts.OfflineDataset(tmp_path / "data")
    assert len(ts.OfflineDataset(tmp_path / "data", allow_incomplete=True)) == 3
    seed = int(re.search(r"seed (\d+)", str(error.value))[1])
    online = ts.OnlineDataset(gated, 9, args=(str(tmp_path),), seed=seed)
    assert content(resume()) == content(online)
    assert len(before) == 1 and before.items() <= stamps(tmp_path / "data").items()


@pytest.mark.parametrize("seed", [None, 3])
@pytest.mark.parametrize(
    "change",
    [
        {"model": quick, "args": ()},
        {"args": ("elsewhere",)},
        {"prior_inflation": True},
        {"prune": False},
        {"num_traces_per_file": 4},
        {"metadata": {"energy": 14}},
    ],
    ids=lambda change: next(iter(change)),
)
def test_another_model_or_option_is_refused(tmp_path, seed, change):
    resume = interrupt(tmp_path, seed=seed, metadata={"energy": 13})
    before = {name: data for name, data in files(tmp_path / "data").items() if name[0] != "."}
    name = next(iter(change)).replace("args", "model")
    with pytest.raises(ts.JobConflictError, match=f"{name} is .* there and .* here.*--abandon"):
        resume(**change)
    assert {n: d for n, d in files(tmp_path / "data").items() if n[0] != "."} == before


def test_a_deleted_shelf_is_restored_by_its_job(tmp_path):
    ts.save_dataset(quick, tmp_path, 9, 3, seed=0)
    before = files(tmp_path)
    shelves(tmp_path)[1].unlink()
    ts.save_dataset(quick, tmp_path, 9, 3, seed=0)
    assert files(tmp_path) == before


@pytest.mark.parametrize(
    "options", [{}, {"workers": 2}, {"prior_inflation": True, "kwargs": {"limit": 4.0}}]
)
def test_the_recipe_in_the_error_repeats_the_failed_run(tmp_path, options):
    with pytest.raises(ts.SimulatorError, match="flaky.* raised ArithmeticError") as first:
        ts.save_dataset(flaky, tmp_path, 300, 2, **options)
    recipe = str(first.value).partition("to repeat that run: ")[2]
    recipe = recipe.replace("...", repr(options.get("kwargs")))
    with pytest.raises(ts.SimulatorError) as second:
        eval(recipe, {"tracestore": ts, "model": flaky})
    assert isinstance(second.value.__cause__, ArithmeticError)
    assert f"{second.value.__cause__} in trace" in str(first.value)


def test_failures_are_drawn_again_and_recorded(tmp_path):
    dataset = ts.save_dataset(flaky, tmp_path / "a", 40, 10, seed=0, max_failures=40)
    assert len(dataset) == 40 and all(trace["x"] <= 1 for trace in dataset)
    assert dataset.failures
    for failure in dataset.failures:
        assert failure.seed == 0 and failure.error.startswith("ArithmeticError: diverged")
        if not failure.attempt:
            with pytest.raises(ts.SimulatorError, match=failure.error):
                ts.OnlineDataset(flaky, 40, seed=0)[failure.trace]
    other = ts.save_dataset(flaky, tmp_path / "b", 40, 7, seed=0, max_failures=40, workers=2)
    assert (content(other), other.failures) == (content(dataset), dataset.failures)
    assert ts.sort_dataset(tmp_path / "a", tmp_path / "c").failures == dataset.failures


@pytest.mark.parametrize("way", ["alone", "workers", "array", "extended"])
def test_max_failures_counts_all_the_traces_of_a_seed(tmp_path, way):
    failures = ts.save_dataset(flaky, tmp_path / "a", 40, seed=0, max_failures=40).failures
    steps = {
        "alone": [{}, {}],
        "workers": [{"workers": 2}],
        "array": [{"task": task, "num_tasks": 2} for task in (0, 1)],
        "extended": [{"num_traces": 20}, {}],
    }[way]

    def run(limit, **step):
        job = {"num_traces": 40, "num_traces_per_file": 5, "max_failures": limit, **step}
        return ts.save_dataset(flaky, tmp_path / "b", seed=0, **job)

    with pytest.raises(ts.SimulatorError, match="max_failures"):
        for step in steps:
            run(len(failures) - 1, **step)
    with pytest.raises(ts.SimulatorError, match="max_failures"):
        run(len(failures) - 1)  # Trying again doesn't start the count again.
    assert run(len(failures)).failures == failures


def test_a_model_that_always_raises_ends(tmp_path):
    with pytest.raises(ts.SimulatorError, match="one failure more than max_failures"):
        ts.save_dataset(flaky, tmp_path, 5, args=(-100,), max_failures=20)


def test_a_tag_that_cannot_be_stored_is_never_skipped(tmp_path):
    with pytest.raises(ts.UnstorableError, match="'handle'.*object.*to repeat"):
        ts.save_dataset(lambda: ts.tag("handle", object()), tmp_path, 5, max_failures=100)
    assert shelves(tmp_path) == []


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"num_traces": 0}, ValueError, "num_traces must be at least 1"),
        ({"num_traces": -3}, ValueError, "num_traces must be at least 1"),
        ({"num_traces": 2.5}, TypeError, "num_traces must be an integer"),
        ({"num_traces_per_file": 0}, ValueError, "num_traces_per_file"),
        ({"num_traces": 10**9, "num_traces_per_file": 1}, ValueError, "1,000,000,000 files"),
        ({"seed": -1}, ValueError, "seed"),
        ({"workers": -1}, ValueError, "workers"),
        ({"max_failures": -1}, ValueError, "max_failures"),
        ({"executor": 4}, TypeError, "executor"),
        ({"model": "quick"}, TypeError, "callable"),
        ({"args": 3}, TypeError, "args"),
        ({"kwargs": {"scael": 2}}, TypeError, "can't call .*quick.*scael"),
        ({"metadata": {"a": object()}}, TypeError, "metadata must be JSON"),
        ({"task": 0, "num_tasks": 2}, ValueError, "seed"),
        ({"task": 2, "num_tasks": 2, "seed": 0}, ValueError, "below 2"),
        ({"path": ""}, ValueError, "empty"),
        ({"path": "memory://data"}, ValueError, "can't write to a memory:// URL"),
    ],
)
def test_bad_input_is_named_and_leaves_nothing_in_the_way(tmp_path, change, error, message):
    job = {"model": quick, "path": tmp_path, "num_traces": 2}
    with pytest.raises(error, match=message):
        ts.save_dataset(**{**job, **change})
    assert len(ts.save_dataset(**job)) == 2


def test_a_file_in_place_of_the_folder_is_kept(tmp_path):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(ValueError, match="is a file"):
        ts.save_dataset(quick, tmp_path / "notes", 2)
    assert (tmp_path / "notes").read_text() == "mine"


def test_odd_paths_can_be_written(tmp_path):
    raw, ordered = tmp_path / "a b [1] é?#%20" / "~raw", tmp_path / "file:x?mode=ro"
    ts.save_dataset(quick, raw, 6, 2, workers=2)
    assert len(list(ts.sort_dataset(raw, ordered))) == 6
    assert {entry.name for entry in tmp_path.iterdir()} == {raw.parent.name, ordered.name}
