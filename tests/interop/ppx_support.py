"""Starts the simulators of ppx_server.py, and watches their processes."""

import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tracestore.interop import ppx

SERVER = Path(__file__).with_name("ppx_server.py")


def command(*arguments, address="{address}"):
    return [sys.executable, str(SERVER), address, *map(str, arguments)]


def simulator(*arguments, **env):
    return ppx.Simulator(command(*arguments), env=env)


@contextmanager
def serving(folder, *arguments):
    """Yields the address and the process of a simulator that is started by hand."""
    address = f"ipc://{folder}/socket"
    with subprocess.Popen(command(*arguments, address=address)) as process:
        try:
            yield address, process
        finally:
            process.kill()


def started(pids):
    return [int(line) for line in pids.read_text().split()] if pids.exists() else []


def alive(pids):
    found = []
    for pid in started(pids):
        with suppress(psutil.NoSuchProcess):
            found += [pid] * (psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    return found


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
