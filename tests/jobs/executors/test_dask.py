"""On a real cluster of two worker processes, on loopback."""

import logging
import os
import random
import signal
import sys
import time
import warnings
from pathlib import Path

import psutil
import pytest
from distributed import Client, LocalCluster
from torch.distributions import Normal
from tornado.ioloop import PeriodicCallback

import tracestore as ts
from tests.jobs.rig import content, files, quick
from tests.support import shelves, walk

MODEL = """
import torch
import tracestore as ts

def model():
    ts.sample("x", torch.distributions.Normal(0.0, 1.0))
"""


def fatal(folder, workers):
    """Kills the first worker that runs it while there are both a shelf and the file `armed`."""
    quick()
    if os.getppid() in workers and shelves(Path(folder, "data")):
        try:
            Path(folder, "armed").rename(Path(folder, f"{os.getppid()}.killed"))
        except FileNotFoundError:
            return
        os.kill(os.getppid(), signal.SIGKILL)  # The model runs in a child of the worker.
        time.sleep(60)


def overheard():
    """Takes long enough for the worker's event loop to draw from `random` meanwhile."""
    time.sleep(0.05)
    quick()


def start_drawing(dask_worker):
    dask_worker.periodic_callbacks["draw"] = callback = PeriodicCallback(random.random, 5)
    callback.start()


def crashing():
    if ts.sample("x", Normal(0.0, 1.0)) > 1:
        warnings.warn("out of range", stacklevel=1)
        os._exit(3)


def test_jobs_on_a_cluster_equal_a_single_process(raw_path, sorted_path, tmp_path, cli):
    """One test, since each start of a cluster takes seconds."""
    cluster = LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        protocol="tcp",
        dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
        local_directory=tmp_path / "dask",
        silence_logs=logging.CRITICAL,
    )
    with cluster, Client(cluster) as client:
        processes = [psutil.Process(pid) for pid in (os.getpid(), *client.run(os.getpid).values())]
        sockets = [each for process in processes[1:] for each in process.net_connections()]
        assert {each.laddr.ip for each in sockets} == {"127.0.0.1"}

        on_cluster = ["--scheduler", cluster.scheduler_address]
        for _ in range(2):  # The second time, Dask must not answer from memory.
            sort = cli("sort", raw_path, tmp_path / "s", "--num-traces-per-file", 100, *on_cluster)
            assert sort.status == 0 and files(tmp_path / "s") == files(sorted_path)
            shelves(tmp_path / "s")[1].unlink()

        (tmp_path / "only_here.py").write_text(MODEL)
        for name, more in (("alone", []), ("cluster", on_cluster)):
            job = [tmp_path / name, "--num-traces", 9, "--num-traces-per-file", 2, "--seed", 0]
            assert cli("generate", f"{tmp_path}/only_here.py:model", *job, *more).status == 0
        assert files(tmp_path / "cluster") == files(tmp_path / "alone")

        vectorized = {"vectorize": 16, "seed": 0, "proposal": {"x": Normal(0.0, 2.0)}}
        for name, executor in (("calls", None), ("spread", client)):  # Calls straddle shelves.
            ts.save_dataset(
                walk, tmp_path / name, 50, 12, tags={"round": 2}, executor=executor, **vectorized
            )
        assert files(tmp_path / "spread") == files(tmp_path / "calls")

        with pytest.raises(ts.SimulatorError, match="ZeroDivisionError.*to repeat"):
            ts.save_dataset(lambda: 1 / 0, tmp_path / "failed", 4, 2, executor=client)

        client.run(start_drawing)
        dataset = ts.save_dataset(overheard, tmp_path / "heard", 4, 2, seed=0, executor=client)
        assert content(dataset) == content(ts.OnlineDataset(overheard, 4, seed=0))

        assert all(
            client.run(lambda: sys.modules["dask.sizeof"].random is __import__("random")).values()
        )

        with pytest.warns(UserWarning, match="out of range"):
            dataset = ts.save_dataset(
                crashing, tmp_path / "crashed", 20, 10, seed=0, executor=client, max_failures=20
            )
        assert {failure.error for failure in dataset.failures} == {"exited with status 3"}

        (tmp_path / "armed").touch()
        workers = [process.pid for process in processes[1:]]
        options = {"args": (str(tmp_path), workers), "seed": 0}
        dataset = ts.save_dataset(fatal, tmp_path / "data", 40, 4, executor=client, **options)
        [victim] = tmp_path.glob("*.killed")
        assert int(victim.stem) in workers
        assert content(dataset) == content(ts.OnlineDataset(fatal, 40, **options))

        executor = client.get_executor()
        ts.sort_dataset(raw_path, tmp_path / "api", num_traces_per_file=100, executor=executor)
        assert files(tmp_path / "api") == files(sorted_path)
