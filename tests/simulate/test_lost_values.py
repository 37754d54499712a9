"""Numbers that rounding would spoil, and statements that no recorder would hear."""

import multiprocessing
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas
import pytest
import torch
from torch.distributions import Normal

import tracestore as ts
from tests.jobs.rig import write

PRIOR = Normal(0.0, 1.0)
GPS = 1126259462.0


def one_by_one(number):
    return lambda: ts.sample("t", None, value=number())


WAYS = {
    "choice": lambda path, number: ts.save_dataset(one_by_one(number), path, 200, seed=0),
    "list": lambda path, number: ts.save_dataset(
        lambda: ts.observe("t", None, [random.random(), number()]), path, 200, seed=0
    ),
    "vectorized": lambda path, number: ts.save_dataset(
        lambda n: ts.observe("t", None, [number() for _ in range(n)]), path, 200, vectorize=200
    ),
    "online": lambda path, number: list(ts.OnlineDataset(one_by_one(number), 200)),
    "writer": lambda path, number: write(path, [ts.record(one_by_one(number)) for _ in range(200)]),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("offset", "spread"), [(GPS, 1), (59000, 0.5), (2, 1e-9)])
def test_python_floats_that_rounding_would_merge_are_refused(tmp_path, way, offset, spread):
    def number():
        return offset + spread * random.random()

    with pytest.raises(ts.UnstorableError, match="'t'.* lie between.*float64"):
        WAYS[way](tmp_path / "refused", number)
    if way not in ("list", "vectorized"):
        traces = WAYS[way](tmp_path / "exact", lambda: np.float64(number()))
        assert len({trace["t"].item() for trace in traces}) == 200


def test_clock_times_are_refused_within_a_list_and_beside_a_mark():
    times = [0.0, *(GPS + n / 200 for n in range(200))]
    with pytest.raises(ts.UnstorableError, match="'t': its Python floats lie between"):
        ts.record(ts.observe, args=("t", None, times))
    with pytest.raises(ts.UnstorableError, match="floats of 't' lie between"):
        list(ts.OnlineDataset(one_by_one(iter(times).__next__), 200))


@pytest.mark.parametrize(
    "number",
    [
        random.random,
        lambda: 300 + random.random(),
        lambda: GPS,
        lambda: float(1e6 + random.randrange(3)),
        lambda: 1.989e30 * random.random(),
        lambda: 10 ** random.uniform(-30, 30),
        lambda: sum(np.random.dirichlet(np.ones(9)).tolist()),
    ],
)
def test_other_python_floats_get_the_default_dtype(number):
    traces = list(
        ts.OnlineDataset(
            lambda: ts.observe("u", PRIOR) + ts.observe("t", None, number()), 50, seed=0
        )
    )
    assert {trace["t"].dtype for trace in traces} == {torch.float32}


@pytest.mark.parametrize("numbers", [[2**63 + 12345, 7, 2**64 - 1], [2**60 + 1, 0.5, -(2**70)]])
def test_large_integer_tags_are_exact_or_refused(tmp_path, numbers):
    rows = ts.save_dataset(lambda n: ts.tag("t", numbers), tmp_path / "rows", 3, vectorize=3)
    assert [trace["t"] for trace in rows] == numbers
    assert [ts.record(ts.tag, args=("t", n))["t"] for n in numbers] == numbers
    with pytest.raises(ts.UnstorableError, match="'t'"), ts.TraceWriter(tmp_path / "w") as writer:
        writer.add_arrays(tags={"t": numbers})
    with pytest.raises(ts.UnstorableError, match="'t'"):
        ts.record(ts.tag, args=("t", pandas.DataFrame({"id": [2**60 + 1], "x": [0.5]})))


def in_a_new_thread():
    thread = threading.Thread(target=ts.tag, args=("b", 1))
    thread.start()
    thread.join()


def in_a_fork():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.apply(ts.sample, ("b", PRIOR))


@pytest.mark.parametrize("place", ["new thread", "old pool", "fork"])
def test_a_statement_outside_the_models_thread_is_refused(tmp_path, place):
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(ts.sample, "b", None, value=3).result() == 3
        elsewhere = {
            "new thread": in_a_new_thread,
            "old pool": lambda: pool.submit(ts.observe, "b", PRIOR).result(),
            "fork": in_a_fork,
        }[place]
        with pytest.raises(ts.UnstorableError, match="'b' ran in a .* that the model started"):
            ts.save_dataset(
                lambda: (ts.sample("a", PRIOR), elsewhere()), tmp_path, 3, max_failures=9
            )


def test_threads_may_compute_for_a_model_or_run_beside_it():
    def model():
        with ThreadPoolExecutor(1) as pool:
            ts.observe("y", None, pool.submit(torch.exp, ts.sample("z", PRIOR)).result())
        recording.set()
        drawn.wait()

    def unrelated():
        recording.wait()
        ts.sample("other", PRIOR)
        drawn.set()

    recording, drawn = threading.Event(), threading.Event()
    threading.Thread(target=unrelated).start()
    assert [variable.address for variable in ts.record(model).variables] == ["z", "y"]
