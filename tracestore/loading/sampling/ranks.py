"""Finds this process's rank, and the number of training processes."""

from __future__ import annotations

import os
from typing import NamedTuple

import torch.distributed

from tracestore.arguments import whole_number

#: The sizes that Open MPI, MVAPICH, and the PMI of MPICH and Intel MPI give their processes.
_MPI_SIZES = ("OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE", "PMI_SIZE")
#: Some launchers number their tasks without saying how many there are.
_TASK_NUMBERS = ("SLURM_PROCID", "PMIX_RANK", "PMI_RANK", "PMI_ID")
#: Slurm's step ids from here on, which may be printed as negative, mark a batch script or a shell.
_SPECIAL_STEPS = 0xFFFFFFF0


class Ranks(NamedTuple):
    """This process's place among the ranks, as far as it is known now.

    Attributes:
        settled: Whether it comes from the arguments, the process group or torchrun. Otherwise a
            process group may yet be started.
        doubt: Why no loop may start, if this process seems to be one of several but has no rank.
            The world size is then the launcher's.
    """

    rank: int
    world_size: int
    settled: bool = True
    doubt: str = ""

    def require(self) -> Ranks:
        """Returns these ranks, or raises if they are in doubt."""
        if self.doubt:
            raise ValueError(
                f"{self.doubt}, but this process has no rank. Call torch.distributed."
                "init_process_group before the loop, start the program with torchrun, or give the "
                "loader or stream rank= and world_size=. If each process is to read all the traces "
                "by itself, give world_size=1, or set RANK=0 and WORLD_SIZE=1"
            )
        return self


def find_ranks(rank: int | None = None, world_size: int | None = None) -> Ranks:
    """Takes the ranks from the arguments, else from the process group, else from torchrun."""
    rank = None if rank is None else whole_number("rank", rank, minimum=0)
    world_size = None if world_size is None else whole_number("world_size", world_size)
    if world_size == 1 and rank is None:
        rank = 0
    if rank is None or world_size is None:
        found = _discover()
        if not found.settled:
            if rank is None and world_size is None:
                return found
            given = "rank" if world_size is None else "world_size"
            return Ranks(0, world_size or 1, False, f"only {given} was given")
        rank = found.rank if rank is None else rank
        world_size = found.world_size if world_size is None else world_size
    if rank >= world_size:
        raise ValueError(f"rank must be below the world size {world_size}, not {rank}")
    return Ranks(rank, world_size)


def _discover() -> Ranks:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return Ranks(torch.distributed.get_rank(), torch.distributed.get_world_size())
    rank, size = _number("RANK"), _number("WORLD_SIZE")
    if rank is not None and size:
        return Ranks(rank, size)
    for name in _MPI_SIZES:
        if size := _number(name):
            return _tasks(name, size)
    if (slurm := _slurm_size()) and (size := _number(slurm)):
        return _tasks(slurm, size)
    for name in _TASK_NUMBERS:
        if number := _number(name):
            return Ranks(0, 1, False, f"srun or mpirun started several tasks ({name} is {number})")
    return Ranks(0, 1, False)


def _tasks(name: str, size: int) -> Ranks:
    """Returns the ranks of a process that a launcher has started as one of `size`, without a
    rank."""
    doubt = f"srun or mpirun started {size} tasks (see {name})"
    return Ranks(0, size, False, doubt if size > 1 else "")


def _slurm_size() -> str | None:
    """Returns the name of the variable that counts srun's tasks, or None in a batch script or an
    interactive shell."""
    env, step = os.environ, _number("SLURM_STEP_ID")
    if "SLURM_STEP_ID" in env and (step is None or not 0 <= step < _SPECIAL_STEPS):
        return None
    # Of the tasks of `srun --pty bash`, only the first has the terminal and runs what is typed.
    if "SLURM_PTY_PORT" in env and _number("SLURM_TASK_PID") != os.getpid():
        return None
    if "SLURM_STEP_NUM_TASKS" in env:
        return "SLURM_STEP_NUM_TASKS"
    return None if step is None else "SLURM_NTASKS"  # Outside a step, it says what was allocated.


def _number(name: str) -> int | None:
    """Returns an environment variable as an integer, or None if it isn't one."""
    try:
        return int(os.environ[name])
    except (KeyError, ValueError):
        return None
