"""A batch of traces, with its three views."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch

from tracestore.loading import transport
from tracestore.loading.by_address import AddressBatch, by_address
from tracestore.loading.contents import Contents
from tracestore.loading.grouping import Grouping
from tracestore.loading.packed import Addresses, Packed, number_by_digest, pack
from tracestore.loading.sub_batch import SubBatch
from tracestore.storage import columns
from tracestore.storage.catalog import Catalog
from tracestore.storage.packing import Packer
from tracestore.storage.rows import Rows
from tracestore.trace.site import CONTROLLED
from tracestore.trace.trace import Trace


class Batch:
    """Traces in their stored form. Tensors are made when they are asked for, afresh each time.

    Attributes:
        skipped: How many damaged traces were left out of this batch, where that was allowed.
    """

    __slots__ = ("_contents", "_grouped", "_indices", "_sources", "skipped")

    def __init__(
        self,
        rows: Rows,
        indices: Sequence[int] | np.ndarray,
        sources: Sequence[int] | np.ndarray | None = None,
        skipped: int = 0,
        device: torch.device | None = None,
    ) -> None:
        self._contents = Contents(rows, device)
        self._indices, self._sources, self.skipped = indices, sources, skipped
        self._grouped: Grouping | None = None

    def __len__(self) -> int:
        return self._contents.rows.count

    def __getitem__(self, key: str) -> Any:
        """The values at an address or a unique name, one row for each trace, in batch order."""
        grouping = self._grouped
        if grouping is not None and grouping.order is not None and key in grouping.contents.staged:
            return grouping.contents.staged[key][np.argsort(grouping.order)]
        return self._contents.stack(key, 0, self._contents.rows.count)

    def __contains__(self, key: str) -> bool:
        """Whether every trace has this address or name."""
        return len(self._contents.matches(key, 0, len(self))) == len(self)

    @property
    def indices(self) -> np.ndarray:
        """Each trace's index in the dataset; -1 in a batch that was collated from a list."""
        return np.array(self._indices, np.int64)

    @property
    def sources(self) -> np.ndarray:
        """For each trace, the position of its source in the stream's list; otherwise zero."""
        return np.array([0] * len(self) if self._sources is None else self._sources, np.int64)

    @property
    def ids(self) -> list[str]:
        return columns.format_ids(self._contents.rows.data(columns.IDENTITY))

    @property
    def log_importance_weights(self) -> torch.Tensor:
        return self._contents.weights(0, len(self))

    @property
    def mean_length_controlled(self) -> float:
        return float(self._contents.rows.structures()["length"].sum()) / max(len(self), 1)

    @property
    def traces(self) -> list[Trace]:
        """One object for each trace, on the CPU. Far slower than the other views."""
        return self._contents.traces(self.sources.tolist())

    @property
    def sub_batches(self) -> list[SubBatch]:
        """The traces by structure. Everything in a sub-batch stacks."""
        grouping = self._grouping()
        return [SubBatch(grouping, number) for number in range(len(grouping.counts))]

    def by_address(self, kind: str = CONTROLLED) -> dict[str, AddressBatch]:
        """The variables of one kind by address, in order of first occurrence."""
        return by_address(self._contents, kind)

    def packed(self, addresses: Addresses | None = None) -> Packed:
        """The controlled choices as flat tensors.

        Args:
            addresses: Whose ids to use: another dataset's `addresses`, or a list of addresses. By
                default they are those of the batch's own dataset. Online and collated traces have
                none, so the id is then a 63-bit digest of the address.
        """
        return pack(self._contents, addresses)

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> Batch:
        """A batch that gives its tensors on a device.

        The latents and observations move now, as a few tensors, and the rest when it is asked for.
        """
        target = torch.device(device)
        if target.type == "cpu":
            return self._copy(None)
        return self._staged(target, lambda tensor: tensor.to(target, non_blocking=non_blocking))

    def pin_memory(self) -> Batch:
        """A batch that `to` can move without blocking. Without CUDA it is this one."""
        return self._staged(None, torch.Tensor.pin_memory) if torch.cuda.is_available() else self

    def _copy(self, device: torch.device | None) -> Batch:
        return Batch(self._contents.rows, self._indices, self._sources, self.skipped, device)

    def _grouping(self) -> Grouping:
        if self._grouped is None:
            self._grouped = Grouping(self._contents)
        return self._grouped

    def _staged_tensors(self) -> dict[str | None, torch.Tensor]:
        return self._grouping().contents.staged

    def _staged(
        self, device: torch.device | None, move: Callable[[torch.Tensor], torch.Tensor]
    ) -> Batch:
        grouping = self._grouping()
        contents, tensors = grouping.contents, self._staged_tensors()
        if not tensors:
            tensors = {key: contents.stack(key, 0, len(self)) for key in contents.shared_places()}
            tensors[None] = torch.from_numpy(np.frombuffer(grouping.floats, np.float32).copy())
        moved = self._copy(device)
        moved._staged_tensors().update({key: move(tensor) for key, tensor in tensors.items()})
        return moved

    def __reduce__(self) -> tuple[Any, ...]:
        rows = transport.flatten(self._contents.rows)
        return _arrive, (rows, self._indices, self._sources, self.skipped)

    def __repr__(self) -> str:
        device = f", on {self._contents.device}" if self._contents.device else ""
        return (
            f"<Batch of {len(self)} traces in {len(self.sub_batches)} sub-batches, "
            f"mean length {self.mean_length_controlled:.1f}{device}>"
        )


def collate(items: Batch | Iterable[Trace]) -> Batch:
    """The `collate_fn` for a DataLoader. It also makes a batch of any list of traces."""
    if isinstance(items, Batch):
        return items
    traces = list(items)
    if not traces:
        raise ValueError("there are no traces to collate")
    return batch_of(traces, [-1] * len(traces))


def batch_of(
    traces: Sequence[Trace], indices: Sequence[int], skipped: int = 0, like: Catalog | None = None
) -> Batch:
    """Packs traces. With `like`, addresses keep the ids that they have in that catalog."""
    packer = Packer()
    for number, trace in enumerate(traces):
        if not isinstance(trace, Trace):
            raise TypeError(f"expected traces, not a {type(trace).__name__}")
        packer.add(trace, *(columns.parse_id(trace.id) if trace.id else (0, number, None)))
    rows = packer.finish()
    if like is None:
        number_by_digest(rows.catalog)
    else:
        rows.catalog.number_addresses_like(like)
    return Batch(rows, indices, [trace.source for trace in traces], skipped)


def _arrive(rows: tuple[Any, ...], *details: Any) -> Batch:
    return Batch(transport.unflatten(*rows), *details)
