"""Stops a run that passes a limit while it is under way, since it may never end by itself."""

from __future__ import annotations

import os
import resource
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from tracestore.errors import UnstorableError
from tracestore.trace import limits

#: A run that holds fewer bytes than this isn't compared with the memory.
_LITTLE = 32 << 20
_CONTROL_GROUPS = Path("/sys/fs/cgroup")


class OversizedRunError(UnstorableError):
    """A run was stopped, because it had passed a limit."""


class StopRun(BaseException):
    """Unwinds a model. It isn't an Exception, which a loop in the model might catch."""


class RunSize:
    """Counts what a run records, and raises StopRun as soon as that is past a limit.

    Args:
        is_bounded: Whether the run has a `max_length`, which is then the only limit to its choices.

    Attributes:
        problem: Why the run was stopped, if it was.
    """

    def __init__(self, is_bounded: bool) -> None:
        self._is_bounded = is_bounded
        self._variables = self._bytes = self._pruned = self._held = 0
        self._room: int | None = None
        self.problem: str | None = None

    def add(self, address: str, size: int) -> None:
        """Counts a variable of `size` bytes."""
        self._variables += 1
        self._bytes += size
        if self._variables > limits.VARIABLES or self._bytes > limits.TRACE_BYTES:
            self.check_trace(address, self._variables, self._bytes)

    def add_pruned(self, address: str) -> None:
        """Counts an uncontrolled choice that the trace leaves out."""
        self._pruned += 1
        if self._pruned > limits.PRUNED_CHOICES and not self._is_bounded:
            self._stop(
                address,
                "the number of uncontrolled choices in a run is past the limit of "
                f"{limits.PRUNED_CHOICES:,}",
                "pass a max_length that allows them",
            )

    def check_trace(self, address: str, variables: int, size: int) -> None:
        """Stops the run if a trace can't have this many variables and bytes."""
        for what, found, limit in (
            ("the number of variables in a trace", variables, limits.VARIABLES),
            ("the size of a trace in bytes", size, limits.TRACE_BYTES),
        ):
            if found > limit:
                problem = f"{what} is {found:,}, past the limit of {limit:,}"
                self._stop(address, problem, "record less in each run")

    def hold(self, address: str, size: int, advice: str) -> None:
        """Counts bytes that stay in memory until the run ends, and that the limit on a trace
        doesn't cover.

        They may take half of the memory, since packing them takes as much again.
        """
        self._held += size
        if self._held > _LITTLE:
            self._room = self._room or _usable_memory(self._held) // 2
            if self._held > self._room:
                problem = (
                    f"the run holds {self._held:,} bytes, past the limit of {self._room:,}, "
                    "which is half of this process's memory"
                )
                self._stop(address, problem, advice)

    def _stop(self, address: str, problem: str, advice: str) -> NoReturn:
        self.problem = self.problem or (
            f"{problem}, so the run was stopped at {address[:100]!r}. Look for a loop that never "
            f"ends, or {advice}"
        )
        raise StopRun(self.problem)


def _usable_memory(held: int) -> int:
    """Returns the most bytes that a run could hold, given that it holds `held` bytes now."""
    page = resource.getpagesize()
    bounds = [os.sysconf("SC_PHYS_PAGES") * page]
    with suppress(OSError):  # Containers and cluster jobs are limited by their control group.
        group = _CONTROL_GROUPS / Path("/proc/self/cgroup").read_text().rpartition(":/")[2].strip()
        for folder in (group, *group.parents):
            with suppress(OSError, ValueError):
                bounds.append(int((folder / "memory.max").read_text()))
    if (addresses := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        with suppress(OSError):
            addresses -= int(Path("/proc/self/statm").read_text().split()[0]) * page - held
        bounds.append(addresses)
    return min(bounds)
