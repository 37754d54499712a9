"""Moves batches to a device one step ahead of their use."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import torch

from tracestore.loading.batch.batch import Batch

Step = Batch | None


def prefetch(batches: Iterable[Step], device: torch.device) -> Iterator[Step]:
    """Yields the batches on a device. On CUDA the next batch is copied on a side stream while the
    caller works on the current one."""
    side = torch.cuda.Stream(device) if device.type == "cuda" else None
    waiting: list[tuple[Step, torch.cuda.Event | None]] = []
    try:
        for batch in batches:
            waiting.append(_send(batch, device, side))
            if len(waiting) > 1:
                yield _receive(*waiting.pop(0), device)
    except Exception:
        # The batch before the one that failed is good, and comes first.
        yield from (_receive(*sent, device) for sent in waiting)
        raise
    yield from (_receive(*sent, device) for sent in waiting)


def _send(
    batch: Step, device: torch.device, side: torch.cuda.Stream | None
) -> tuple[Step, torch.cuda.Event | None]:
    """Starts to move a batch, and returns it with the CUDA event that marks the end of the copy."""
    if batch is None or side is None:
        return None if batch is None else batch.to(device), None
    with torch.cuda.stream(side):
        return batch.to(device, non_blocking=True), side.record_event()


def _receive(batch: Step, copied: torch.cuda.Event | None, device: torch.device) -> Step:
    """Makes the current CUDA stream wait until a batch has been copied, and returns the batch."""
    if batch is not None and copied is not None:
        current = torch.cuda.current_stream(device)
        current.wait_event(copied)
        for tensor in batch._staged_tensors().values():
            tensor.record_stream(current)  # Or its memory could be reused while it is being read.
    return batch
