"""Jobs on mounts whose system calls really fail, also for SQLite."""

import errno
import fcntl
import os
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest

import tracestore as ts
from tests.jobs.rig import litter
from tests.support import imaging, python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs LD_PRELOAD and /proc")


def without_locks(folder, number):
    os.environ["LOCK_ERRNO"] = str(number)
    with open(folder / f"probe-{number}", "w") as probe, pytest.raises(OSError) as refusal:
        fcntl.flock(probe, fcntl.LOCK_EX)
    assert refusal.value.errno == number
    with pytest.raises(sqlite3.OperationalError):
        sqlite3.connect(probe.name).execute("CREATE TABLE locked (a)")

    raw, ordered = folder / f"raw-{number}", folder / f"sorted-{number}"
    ts.save_dataset(imaging, raw, 40, 10, workers=2)
    with ts.TraceWriter(raw) as writer:
        writer.add(ts.OfflineDataset(raw)[0])
    assert len(list(ts.sort_dataset(raw, ordered, num_files=2, memory_limit=65536))) == 41
    assert litter(raw) == litter(ordered) == []
    del os.environ["LOCK_ERRNO"]


def without_space(folder, number):
    raw = folder / f"full-{number}"
    for job in (
        lambda: ts.save_dataset(imaging, raw, 30, 15, seed=0, workers=2, max_failures=5),
        lambda: ts.save_dataset(imaging, raw, 230, 200, seed=0),  # It fails before the commit.
        lambda: ts.sort_dataset(raw, folder / f"full-sorted-{number}"),
    ):
        os.environ["SPACE_ERRNO"] = str(number)
        with pytest.raises(OSError, match=f"{os.strerror(number)}: .*full-.*sqlite'") as refusal:
            job()
        assert refusal.value.errno == number
        del os.environ["SPACE_ERRNO"]
        assert not job().failures


def test_no_locks_and_no_space(tmp_path):
    """All in one process, which has to be started for it."""
    library, source = tmp_path / "refusing.so", Path(__file__).with_name("refusing.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
    done = python(__file__, tmp_path, env={"LD_PRELOAD": str(library)})
    assert done.stdout.split() == ["ENOSYS", "ENOLCK", "ENOSPC", "EDQUOT"]


if __name__ == "__main__":
    for check, name in (
        (without_locks, "ENOSYS"),  # Lustre, mounted with noflock.
        (without_locks, "ENOLCK"),  # NFS without its lock daemon.
        (without_space, "ENOSPC"),
        (without_space, "EDQUOT"),
    ):
        check(Path(sys.argv[1]), getattr(errno, name))
        print(name, flush=True)
