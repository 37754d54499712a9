"""Decides when a process may fork, and ties a child's life to its parent's."""

from __future__ import annotations

import ctypes
import fcntl
import os
import signal
import stat
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

_POLL_SECONDS = 0.1
_PR_SET_PDEATHSIG = 1
#: The files that the drivers of CUDA, ROCm, WSL and Intel's GPUs open when they start.
_DRIVERS = ("/dev/nvidia", "/dev/kfd", "/dev/dxg", "/dev/dri/", "/dev/accel")

_forbidden = ContextVar("tracestore_forks_forbidden", default=False)


def can_fork() -> bool:
    """Says whether child processes may be forked, which saves the seconds of importing torch.

    A fork can't use a GPU whose driver has started in the parent. `torch.cuda.is_available()`
    starts the driver while `is_initialized()` stays false, so this looks for the driver's open
    files.
    """
    if sys.platform != "linux" or _forbidden.get():
        return False
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        return False
    return not any(name.startswith(_DRIVERS) for name in _open_files())


def native_threads() -> set[Path]:
    """Returns the threads of this process, including those that native code has started."""
    return set(Path("/proc/self/task").glob("*"))


@contextmanager
def without_forks() -> Iterator[None]:
    """Makes child processes be spawned, and not forked, within the block."""
    token = _forbidden.set(True)
    try:
        yield
    finally:
        _forbidden.reset(token)


def reopen_inputs() -> None:
    """Gives a fork its own position in each file that is open for reading.

    Otherwise what it reads would be missing when its parent, or another fork, reads on.
    """
    for link in list(Path("/proc/self/fd").glob("*")):
        with suppress(OSError):  # It was closed meanwhile, or can't be opened again.
            number = int(link.name)
            is_input = fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
            if is_input and stat.S_ISREG(os.fstat(number).st_mode):
                with open(link, "rb", buffering=0) as own:
                    own.seek(os.lseek(number, 0, os.SEEK_CUR))
                    os.dup2(own.fileno(), number, os.get_inheritable(number))


def die_with(parent: int) -> None:
    """Makes this process end when the process with the id `parent` does."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_POLL_SECONDS)
        os._exit(1)

    # The kernel also ends a process whose native simulator never lets another thread run.
    armed = sys.platform == "linux" and not ctypes.CDLL(None).prctl(
        _PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL)
    )
    if not armed or os.getppid() != parent:
        threading.Thread(target=watch, daemon=True).start()


def _open_files() -> Iterator[str]:
    for link in Path("/proc/self/fd").glob("*"):
        with suppress(OSError):  # It was closed meanwhile.
            yield os.readlink(link)
