"""Models and helpers that tests of many parts share."""

import os
import subprocess
import sys
from pathlib import Path

import torch
from torch.distributions import Categorical, Normal

import tracestore as ts

ROOT = Path(__file__).resolve().parent.parent


def branching(noise=0.1):
    """Three structures, of lengths 2 to 4."""
    k = ts.sample("k", Categorical(torch.ones(3)))
    total = sum(ts.sample("z", Normal(0.0, 1.0)) for _ in range(int(k) + 1))
    ts.observe("y", Normal(total, noise))
    ts.tag("total", total)


def imaging():
    """Has something in every column: a sparse image, a dense one, text and a ragged tag."""
    k = int(ts.sample("k", Categorical(torch.ones(4))))
    spots = ts.sample("spots", Normal(torch.zeros(k + 1), 1.0))
    image = torch.zeros(40, 40)
    image[k, : k + 1] = spots
    ts.observe("image", None, image)
    ts.observe("noise", Normal(torch.zeros(600), 1.0))
    ts.observe("y", Normal(spots.sum(), 1.0))
    ts.tag("label", f"class {k}")
    ts.tag("ragged", torch.arange(k))


def ids(batches):
    return [trace_id for batch in batches for trace_id in batch.ids]


def by_id(traces):
    return {trace.id: trace for trace in traces}


def shelves(path):
    return sorted(Path(path).glob("*.sqlite"))


def environment(**more):
    """For a child process that imports these tests."""
    return {**os.environ, "PYTHONPATH": str(ROOT), **more}


def python(*arguments, check=True, env=None, **options):
    """Runs this interpreter, and returns the finished process."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=environment(**(env or {})),
        capture_output=True,
        text=True,
        timeout=200,
        **options,
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def walk(n=1):
    """Vectorized: each row walks until it has left an interval."""
    x, going = torch.zeros(n), torch.ones(n, dtype=torch.bool)
    while going.any():
        x = torch.where(going, ts.sample("x", Normal(x, 1.0), where=going), x)
        going = going & (x.abs() < 2)
    ts.observe("y", Normal(x, 0.1))


def num_choices(batch):
    return sum(trace.length_controlled for trace in batch.traces)
