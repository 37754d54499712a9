"""Kills generate, append, sort, overwrite and import at random moments, and checks what is left.

    python tools/kill_soak.py [--kills 200] [--seed 0]

Each job is the real command in a fork of this process, so the signal lands in the work and not in
Python's start-up. After each kill: no worker is left, a reader gets a whole dataset or an error,
and every published shelf is whole. The command is then run again, and may be killed again. Once it
ends, the folder must equal an unbroken run's, and no published shelf may have been written twice.
"""

from __future__ import annotations

import argparse
import os
import random
import shutil
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import psutil

import tracestore as ts
from tracestore.cli import main as program

MODEL = """
import torch
from torch.distributions import Categorical, Normal
import tracestore as ts

def model():
    for _ in range(1 + int(ts.sample("k", Categorical(torch.ones(4))))):
        ts.sample("z", Normal(0.0, 1.0))
    ts.observe("y", Normal(torch.zeros(300), 1.0))
"""
PATIENCE_SECONDS = 60


@dataclass(frozen=True)
class Job:
    name: str
    command: str
    #: Whether the destination holds a dataset beforehand.
    occupied: bool = False


JOBS = [
    Job("generate", "generate soak_model.py:model out --seed 1 --num-traces 120 {size}"),
    Job("append", "generate soak_model.py:model out --seed 1 --num-traces 120 {size}", True),
    Job("sort", "sort raw out {size} --memory-limit 200kB"),
    Job("overwrite", "sort raw out {size} --overwrite", True),
    Job("import", "import shards out"),
]


def start(job: Job, workers: int) -> int:
    """Returns the pid, which also names the process group, once the signal handlers are set."""
    arguments = job.command.format(size="--num-traces-per-file 15").split()
    ready, tell = os.pipe()
    if pid := os.fork():
        os.close(tell)
        os.read(ready, 1)
        os.close(ready)
        return pid
    try:
        os.setpgid(0, 0)
        log = os.open("log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
        invoke = program.commands.invoke
        program.commands.invoke = lambda context: (os.close(tell), invoke(context))[1]
        sys.argv = ["tracestore", *arguments, "--workers", str(workers)]
        program.main()
    except SystemExit as stop:
        os._exit(stop.code)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(70)


def wait(pid: int) -> int:
    """The exit status, once the process and all its workers are gone."""
    deadline, status = time.monotonic() + PATIENCE_SECONDS, None
    while status is None or group_is_alive(pid):
        if time.monotonic() > deadline:
            os.killpg(pid, signal.SIGKILL)
            raise AssertionError("it hung" if status is None else "a worker outlived its parent")
        if status is None and (ended := os.waitpid(pid, os.WNOHANG))[0]:
            status = os.waitstatus_to_exitcode(ended[1])
        time.sleep(0.002)
    return status


def group_is_alive(group: int) -> bool:
    for pid in psutil.pids():
        try:
            if os.getpgid(pid) == group and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                return True
        except (ProcessLookupError, psutil.NoSuchProcess):
            continue
    return False


def ids(path: str, **options: bool) -> list[str] | None:
    """Reads every trace, and so checks every block. None if there is no whole dataset."""
    try:
        with ts.OfflineDataset(path, **options) as dataset:
            return list(dataset.__getitems__(range(len(dataset))).ids) if len(dataset) else []
    except ts.CorruptDatasetError:
        raise
    except (ts.IncompleteDatasetError, ts.DatasetNotFoundError):
        return None


def stamps() -> dict[str, tuple[int, int]]:
    return {s.name: (s.stat().st_ino, s.stat().st_mtime_ns) for s in Path("out").glob("*.sqlite")}


def state() -> tuple[list[str], list[str] | None]:
    return sorted(os.listdir("out")), ids("out")


def reset(job: Job) -> None:
    shutil.rmtree("out", ignore_errors=True)
    if job.occupied:
        shutil.copytree("raw", "out")


class Soak:
    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        self.kills: Counter[tuple[str, str]] = Counter()
        self.seen: Counter[str] = Counter()
        self.seconds: dict[Job, float] = {}
        self.unbroken = {}
        for job in JOBS:
            reset(job)
            began = time.monotonic()
            assert wait(start(job, 1)) == 0, Path("log").read_text()
            self.seconds[job], self.unbroken[job] = time.monotonic() - began, state()

    def round(self, job: Job, most_kills: int) -> None:
        """Kills a job up to `most_kills` times, and then lets it finish."""
        reset(job)
        names, whole = self.unbroken[job]
        before, published = ids("out"), {}
        for _ in range(most_kills):
            if not self.kill(job):
                break
            found = ids("out")
            assert found in (whole, before, *[None] * (job.name != "append")), "a partial dataset"
            self.seen["an error" if found is None else "a whole dataset"] += 1
            ids("out", allow_incomplete=True)
            published = {**{n: s for n, s in stamps().items() if n in names}, **published}
        assert wait(start(job, self.random.choice([1, 2]))) == 0, "the rerun failed"
        assert state() == (names, whole), f"the result differs: {sorted(os.listdir('out'))}"
        assert published.items() <= stamps().items(), "a published shelf was written again"

    def kill(self, job: Job) -> bool:
        """False if the job ended first."""
        number = self.random.choice([signal.SIGKILL] * 2 + [signal.SIGINT, signal.SIGTERM])
        pid = start(job, self.random.choice([1, 2]))
        time.sleep(self.random.uniform(0, self.seconds[job]))
        self.random.choice([os.kill, os.killpg])(pid, number)
        status = wait(pid)
        assert status in (0, -number, 128 + number), f"{number.name} gave the status {status}"
        assert "Traceback" not in Path("log").read_text(), f"{number.name} gave a traceback"
        self.kills[job.name, number.name] += status != 0
        return status != 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0, help="chooses the signals and the moments")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", ".*left out")
    folder = tempfile.mkdtemp(prefix="kill_soak-")
    os.chdir(folder)
    Path("soak_model.py").write_text(MODEL)
    for command in (
        "generate soak_model.py:model raw --seed 0 --num-traces 120 --num-traces-per-file 15",
        "export raw shards --num-traces-per-file 15",
        "import shards warm",  # So that the forks have nothing left to import.
        "sort raw warmer",
    ):
        assert program.run(command.split()) == 0
    soak, rounds = Soak(options.seed), 0
    while (left := options.kills - soak.kills.total()) > 0:
        job, rounds = JOBS[rounds % len(JOBS)], rounds + 1
        try:
            soak.round(job, min(left, 3))
        except (AssertionError, ts.TraceStoreError) as error:
            print(f"FAILED in {job.name}, after {soak.kills.total()} kills: {error}")
            print(f"{Path('log').read_text()}The folder is kept: {folder}")
            return 1
    shutil.rmtree(folder)
    for job in JOBS:
        counts = (f"{n} {name}" for (of, name), n in sorted(soak.kills.items()) if of == job.name)
        print(f"{job.name:<10} {', '.join(counts)}")
    readers = " and ".join(f"{what} {n} times" for what, n in soak.seen.items())
    print(f"{soak.kills.total()} kills in {rounds} jobs, and no fault; readers got {readers}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
