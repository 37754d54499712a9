"""Which of how many training processes this one is."""

from __future__ import annotations

import inspect
import os
import sys
import warnings

import torch.distributed

from tracestore.arguments import whole_number

_ACCELERATE = "accelerate.data_loader"
_SHARDING_WRAPPERS = ("BatchSamplerShard", "IterableDatasetShard", "DataLoaderDispatcher")


def resolve(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """From the arguments, else torch.distributed, else torchrun's or SLURM's variables."""
    if world_size == 1 and rank is None:
        rank = 0
    if rank is None or world_size is None:
        found = _discover()
        if found is None and (rank, world_size) != (None, None):
            raise ValueError("give both rank and world_size: no launcher's variables are set")
        found_rank, found_size = found or (0, 1)
        rank = found_rank if rank is None else rank
        world_size = found_size if world_size is None else world_size
    rank, world_size = whole_number("rank", rank, minimum=0), whole_number("world_size", world_size)
    if rank >= world_size:
        raise ValueError(f"rank must be below the world size {world_size}, not {rank}")
    return rank, world_size


def _discover() -> tuple[int, int] | None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    env = os.environ
    if "RANK" in env and "WORLD_SIZE" in env:
        return _number("RANK"), _number("WORLD_SIZE")
    if "SLURM_PROCID" in env:
        # A batch script has these variables too, but it is one process until it calls srun.
        script = "SLURM_JOB_ID" in env and "SLURM_STEP_ID" not in env and env["SLURM_PROCID"] == "0"
        for size in () if script else ("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"):
            if size in env:
                return _slurm_task(_number("SLURM_PROCID"), _number(size))
    if env.get("WORLD_SIZE", "1") != "1":
        raise ValueError(
            "WORLD_SIZE is set but RANK isn't; give rank and world_size, "
            "or make the loader after torch.distributed is initialized"
        )
    return None


def _slurm_task(rank: int, size: int) -> tuple[int, int]:
    """Of the tasks of `srun --pty bash`, only the first has the terminal and runs what is typed."""
    started_by_srun = os.environ.get("SLURM_TASK_PID") == str(os.getpid())
    if rank or size == 1 or "SLURM_PTY_PORT" not in os.environ or started_by_srun:
        return rank, size
    warnings.warn(
        f"SLURM's variables speak of {size} tasks, but this looks like an interactive shell, so "
        "this process gets all the traces. Give world_size=1 to confirm that, or rank and "
        "world_size to share them out",
        stacklevel=5,
    )
    return 0, 1


def refuse_second_sharding(world_size: int) -> None:
    """Raises if Accelerate is about to share out what is already one rank's share.

    It wraps a prepared DataLoader's sampler or dataset without telling them, so the only sign is
    that the wrapper is among the callers.
    """
    if world_size == 1 or _ACCELERATE not in sys.modules:
        return
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__") != _ACCELERATE:
            continue
        if type(frame.f_locals.get("self")).__name__ in _SHARDING_WRAPPERS:
            raise ValueError(
                f"this DataLoader already gives each of the {world_size} ranks its share, and "
                "accelerator.prepare() would share that out again and lose traces. Leave it out "
                "of prepare(), and use make_loader(..., device=accelerator.device)"
            )


def _number(name: str) -> int:
    try:
        return int(os.environ[name])
    except ValueError:
        raise ValueError(f"{name} must be an integer, not {os.environ[name]!r}") from None
