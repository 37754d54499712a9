"""Communication between the ranks of a training run. A single process sends no messages."""

from __future__ import annotations

import atexit
import os
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from tracestore.inference.network.statistics import FittedStatistics


def join(device: torch.device | str | int) -> torch.device:
    """Starts the process group under a launcher, and returns this rank's device."""
    device = torch.device(device)
    if device.type == "cuda" and not torch.cuda.is_available():
        raise ValueError(f"device is {device}, but torch finds no CUDA device")
    if device.type == "cuda" and device.index is None:
        device = torch.device(
            "cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
        )
        torch.cuda.set_device(device)
    launched = all(os.environ.get(name) for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR"))
    if launched and os.environ["WORLD_SIZE"] != "1" and not dist.is_initialized():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    return device


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def require_same_ranks(sampler: Any) -> None:
    """Raises unless a sampler has the rank and the world size of this process in its group.

    Otherwise the processes that average their gradients would skip or repeat some traces.
    """
    if (sampler.rank, sampler.world_size) != (rank(), world_size()):
        found = f"is rank {rank()} of {world_size()} in its process group"
        raise ValueError(
            f"the traces are shared out for rank {sampler.rank} of {sampler.world_size}, but this "
            f"process {found if dist.is_initialized() else 'would train alone on that share'}. "
            "Leave out a stream's rank and world_size, and to train on several ranks, start the "
            "program with torchrun or call torch.distributed.init_process_group first"
        )


def share_state(network: nn.Module) -> None:
    """Copies the network's weights, buffers and statistics from rank 0 to all other ranks."""
    if world_size() > 1:
        state = [{name: tensor.cpu() for name, tensor in network.state_dict().items()}]
        dist.broadcast_object_list(state, 0)
        network.load_state_dict(state[0])


def merge_buffers(network: nn.Module) -> None:
    """Makes the network's buffers and the ranges of its choices equal on all ranks.

    Both change during training, and averaging the gradients doesn't synchronize them. Buffers, such
    as a BatchNorm's, are copied from rank 0. The range of a choice without a prior is widened to
    cover the values that any rank has seen.
    """
    if world_size() == 1:
        return
    for buffer in network.buffers():
        dist.broadcast(buffer, 0)
    device = next(network.parameters()).device
    for statistics in (each for each in network.modules() if isinstance(each, FittedStatistics)):
        for name, reduction in (("lowest", dist.ReduceOp.MIN), ("highest", dist.ReduceOp.MAX)):
            dist.all_reduce(ends := statistics.tensors[name].to(device), reduction)
            statistics.tensors[name] = ends.cpu()


def average_gradients(parameters: Sequence[Tensor], metrics: list[float]) -> list[float]:
    """Averages the parameters' gradients over the ranks, in place.

    Returns the sum of each of the `metrics` over the ranks. They are sent with the gradients, which
    saves a second message.
    """
    if world_size() == 1:
        return metrics
    parts = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
    flat = torch.cat([*(part.flatten() for part in parts), parts[0].new_tensor(metrics)])
    dist.all_reduce(flat)
    *gradients, sums = flat.split([*(part.numel() for part in parts), len(metrics)])
    for parameter, gradient in zip(parameters, gradients):
        parameter.grad = (gradient / world_size()).view_as(parameter).to(parameter)
    return sums.tolist()


def total(number: float, device: torch.device) -> float:
    """Returns the sum of a number over the ranks."""
    if world_size() == 1:
        return number
    message = torch.tensor(number, dtype=torch.float64, device=device)
    dist.all_reduce(message)
    return message.item()


def wait_for_all() -> None:
    if world_size() > 1:
        dist.barrier()
