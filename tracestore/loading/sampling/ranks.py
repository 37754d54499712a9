"""Which of how many training processes this one is."""

from __future__ import annotations

import os

import torch.distributed

from tracestore.arguments import whole_number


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
                return _number("SLURM_PROCID"), _number(size)
    if env.get("WORLD_SIZE", "1") != "1":
        raise ValueError(
            "WORLD_SIZE is set but RANK isn't; give rank and world_size, "
            "or make the loader after torch.distributed is initialized"
        )
    return None


def _number(name: str) -> int:
    try:
        return int(os.environ[name])
    except ValueError:
        raise ValueError(f"{name} must be an integer, not {os.environ[name]!r}") from None
