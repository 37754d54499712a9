"""Moves tensors to a device that may lack double precision, such as Apple's GPUs."""

from __future__ import annotations

import torch

_NARROWER = {torch.float64: torch.float32, torch.complex128: torch.complex64}


def to_device(
    tensor: torch.Tensor, device: torch.device, non_blocking: bool = False
) -> torch.Tensor:
    """Moves a tensor to a device. A float64 tensor becomes float32 if the device lacks float64."""
    if tensor.dtype in _NARROWER and not _has_float64(device):
        tensor = tensor.to(_NARROWER[tensor.dtype])
    return tensor.to(device, non_blocking=non_blocking)


def _has_float64(device: torch.device) -> bool:
    try:
        torch.empty(0, dtype=torch.float64, device=device)
    except TypeError:
        return False
    return True
