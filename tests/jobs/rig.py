"""What the tests of jobs share: small models, forked children and ways to compare folders."""

import os
import random
import re
import signal
import sys
import tempfile
import time
import traceback
import warnings
from contextlib import suppress
from pathlib import Path

import filelock
import numpy as np
import psutil
import torch
from torch.distributions import Normal

import tracestore as ts
from tests.support import shelves
from tracestore.cli.main import main
from tracestore.jobs.importing import Start, pack_runs
from tracestore.storage.columnar.bulk import pack_statements
from tracestore.trace.executed import Executed
from tracestore.trace.site import make_site

_PATIENCE_SECONDS = 120


def quick(scale=1.0):
    """Six structures, of lengths 1 and 2."""
    for _ in range(1 + random.randrange(2)):
        ts.sample(random.choice("ab"), Normal(0.0, scale, validate_args=False))
    ts.tag("number", random.random())


def gated(folder):
    """Like `quick`, but acts on a file in `folder` once a shelf exists in `folder/data`."""
    quick()
    folder = Path(folder)
    if shelves(folder / "data"):
        if (folder / "raise").exists():
            raise RuntimeError("the licence server is down")
        if (folder / "wait").exists():
            (folder / f"{os.getpid()}.waiting").touch()
            wait_until(lambda: not (folder / "wait").exists())


class Counting:
    """An importer of `parts` parts with two traces each."""

    source = "counting"

    def __init__(self, parts):
        self.options, self.metadata, self.counts = {}, {}, [2] * parts

    def start(self, part):
        return Start(f"part {part}", 7, 2 * part)

    def read(self, part):
        rows = range(2 * part, 2 * part + 2)
        return pack_runs((numbered(row), (7, row, 0)) for row in rows)


def numbered(number, length=1, address="x", width=()):
    value = torch.full(width, float(number))
    return ts.Trace(ts.Variable(f"{address}{at}", value) for at in range(length))


def write(path, traces, **options):
    with ts.TraceWriter(path, **options) as writer:
        for trace in traces:
            writer.add(trace)
    return ts.OfflineDataset(path)


def told(job, *args, **kwargs):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always", UserWarning)
        job(*args, **kwargs)
    return "\n".join(str(each.message) for each in seen if each.category is UserWarning)


def table(values, origin=1):
    """Generated traces with one float32 choice each."""
    site = make_site("x", "x", "controlled", ("tensor", "float32", ()), None, ())
    matrix = np.asarray(values, np.float32).reshape(-1, 1).view(np.uint8)
    return pack_statements([Executed([site], matrix)], np.zeros(len(matrix)), origin, 0, check=1)


def content(traces):
    """Ids and values, in order."""
    return [
        (t.id, [(v.address, torch.as_tensor(v.value).tolist()) for v in t.variables])
        for t in traces
    ]


def files(path):
    """What each file holds, apart from the dates and commits in a record's history."""
    return {entry.name: _contents(entry) for entry in Path(path).iterdir() if entry.is_file()}


def _contents(file):
    varying = rb'"(date|commit)":("[^"]*"|null)|^{"format":1,"checksum":"\w+"'
    return re.sub(varying, b"", file.read_bytes()) if file.suffix == ".json" else file.read_bytes()


def stamps(path):
    """Changes if a shelf is written again."""
    return {s.name: (s.stat().st_ino, s.stat().st_mtime_ns) for s in shelves(path)}


def litter(path):
    return [name for name in os.listdir(path) if name.startswith(".")]


def disable_locks(monkeypatch):
    """As on a file system whose locks hold within one node."""
    monkeypatch.setattr(filelock.FileLock, "acquire", lambda *args, **kwargs: None)
    monkeypatch.setattr(filelock.FileLock, "release", lambda *args, **kwargs: None)


def wait_until(condition):
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Child:
    """Calls a function in a fork, which is a process group of its own and has torch loaded."""

    def __init__(self, function, *args, **kwargs):
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115
        self.status = self.output = None
        self.pid = os.fork()
        if not self.pid:
            status = 1
            try:
                os.setpgid(0, 0)
                # A shell starts a background job with SIGINT ignored, and that is inherited.
                signal.signal(signal.SIGINT, signal.default_int_handler)
                sys.stdout = sys.stderr = self._log
                function(*args, **kwargs)
                status = 0
            except SystemExit as stop:
                status = stop.code
            except BaseException:
                traceback.print_exc()
            finally:
                with suppress(OSError):
                    self._log.flush()
                os._exit(status)

    def __enter__(self):
        return self

    def __exit__(self, *details):
        if self.status is None:
            os.kill(self.pid, signal.SIGKILL)
            self.wait()

    def is_running(self):
        return not is_gone(self.pid)

    def wait(self):
        self.status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        with self._log:
            self._log.seek(0)
            self.output = self._log.read()
        return self.status


def succeed(*children):
    for child in children:
        child.wait()
    assert [child.output for child in children if child.status] == []


def program(*arguments):
    """The real entry point, with its signal handlers. For a Child."""
    sys.argv = ["tracestore", *map(str, arguments)]
    main()
