"""Datasets to damage, and ways to damage them."""

import os
import pickle
import resource
import shutil
import signal
from pathlib import Path

import tracestore as ts
from tests.format.reader import read_table


def copy(source, tmp_path, name="dataset"):
    return Path(shutil.copytree(source, tmp_path / name))


def read(path, **options):
    with ts.OfflineDataset(path, **options) as dataset:
        return list(dataset)


def contents(path):
    return {file.name: file.read_bytes() for file in path.iterdir() if file.is_file()}


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def flip_record(path, key="data/0"):
    """Changes one byte of a shelf's record."""
    record, data = read_table(path)[key], path.read_bytes()
    pieces = (record[start : start + 24] for start in range(0, len(record), 24))
    flip(path, data.index(next(piece for piece in pieces if data.count(piece) == 1)))


def in_child(function, memory=None, seconds=None):
    """What a forked child returns or raises, given so many more bytes of address space and so
    many seconds of CPU time."""
    source, sink = os.pipe()
    if not (pid := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(200)
            if seconds is not None:
                resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
            if memory is not None:
                used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
                resource.setrlimit(resource.RLIMIT_AS, (used + memory, used + memory))
            try:
                outcome = function(), None
            except BaseException as error:
                outcome = None, error
            with open(sink, "wb") as stream:
                pickle.dump(outcome, stream)
        finally:
            os._exit(0)
    os.close(sink)
    with open(source, "rb") as stream:
        data = stream.read()
    _, status = os.waitpid(pid, 0)
    assert data, f"the child ended with the status {status}"
    result, error = pickle.loads(data)
    if error is not None:
        raise error
    return result
