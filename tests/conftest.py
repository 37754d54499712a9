import os
import random
import secrets
from types import SimpleNamespace

import pytest
import torch
from hypothesis import HealthCheck, settings

import tracestore as ts
from tests.support import branching
from tracestore.cli.main import run
from tracestore.jobs import writer

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
torch.set_num_threads(1)
# Even without credentials, gcsfs would ask Google's metadata server and open a gRPC channel.
os.environ.update(NO_GCE_CHECK="true", GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false", MPLBACKEND="agg")


@pytest.fixture(autouse=True)
def repeatable_ids(monkeypatch):
    """A writer's ids are random, and they decide splits. Forks still get ids of their own."""
    pid, seeded = os.getpid(), random.Random(0)

    def randbits(count):
        return seeded.getrandbits(count) if os.getpid() == pid else secrets.randbits(count)

    monkeypatch.setattr(writer, "secrets", SimpleNamespace(randbits=randbits))


@pytest.fixture(scope="session")
def raw_path(tmp_path_factory):
    """400 unsorted traces in 4 shelves. Copy it before changing it."""
    path = tmp_path_factory.mktemp("shared") / "raw"
    ts.save_dataset(branching, path, 400, 100, seed=0, metadata={"energy": 13})
    return path


@pytest.fixture(scope="session")
def sorted_path(raw_path):
    """The same traces, sorted into 4 shelves. Copy it before changing it."""
    path = raw_path.with_name("sorted")
    ts.sort_dataset(raw_path, path, num_traces_per_file=100)
    return path


@pytest.fixture
def cli(capsys):
    """Runs a command in this process, and returns its status, out and err."""

    def call(*arguments):
        capsys.readouterr()
        status = run([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return call
