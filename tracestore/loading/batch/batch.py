"""A batch of traces, and its views."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch

from tracestore.errors import TraceStoreError
from tracestore.loading.batch import masks, pickling
from tracestore.loading.batch.by_address import AddressBatch, by_address
from tracestore.loading.batch.by_family import FamilyBatch, by_family
from tracestore.loading.batch.decoder import BatchDecoder
from tracestore.loading.batch.grouping import Grouping
from tracestore.loading.batch.packed import Addresses, Packed, pack
from tracestore.loading.batch.sub_batch import SubBatch
from tracestore.storage.columnar import columns
from tracestore.storage.columnar.packing import Packer
from tracestore.storage.columnar.rows import Rows, unite
from tracestore.trace.devices import to_device
from tracestore.trace.site import CONTROLLED
from tracestore.trace.trace import Trace


class Batch:
    """The traces of one training step.

    A batch holds its traces in their stored form, and offers several views of them: `batch[key]`,
    `sub_batches`, `by_family`, `by_address`, `packed`, `padded` and `traces`. Every tensor is made
    afresh, so you may change it in place. Loaders, streams and `collate` make batches, and the
    constructor's arguments are internal.

    Attributes:
        skipped: How many damaged traces were left out of this batch, if `on_damage` allowed that.
    """

    __slots__ = ("_decoder", "_grouped", "_indices", "_sources", "skipped")

    def __init__(
        self,
        rows: Rows,
        indices: Sequence[int] | np.ndarray,
        sources: Sequence[int] | np.ndarray | None = None,
        skipped: int = 0,
        device: torch.device | None = None,
    ) -> None:
        self._decoder = BatchDecoder(rows, device)
        self._indices, self._sources, self.skipped = indices, sources, skipped
        self._grouped: Grouping | None = None

    def __len__(self) -> int:
        """Returns the number of traces."""
        return self._decoder.rows.count

    def __getitem__(self, key: str) -> Any:
        """Returns the values at an address or a unique name, [traces, ...], in the batch's order.

        Raises a KeyError if no trace has the `key`, and a NotStackableError if only some have it or
        their shapes differ. Tags that don't stack come as a list.
        """
        decoder, grouping = self._decoder, self._grouped
        if grouping is not None and grouping.order is not None and key in grouping.decoder.staged:
            return grouping.decoder.staged[key][np.argsort(grouping.order)]
        return decoder.stack(key, 0, decoder.rows.count)

    def __contains__(self, key: str) -> bool:
        """Returns whether every trace has this address or name."""
        return len(self._decoder.matches(key, 0, len(self))) == len(self)

    @property
    def indices(self) -> np.ndarray:
        """Each trace's index in the dataset, [traces]. It is -1 in a batch that was collated from a
        list."""
        return np.array(self._indices, np.int64)

    @property
    def sources(self) -> np.ndarray:
        """The index of each trace's dataset in a stream's `sources`, [traces]. It is zero for a
        batch that doesn't come from a stream."""
        return np.array([0] * len(self) if self._sources is None else self._sources, np.int64)

    @property
    def ids(self) -> list[str]:
        """The id of each trace."""
        return columns.format_ids(self._decoder.rows.data(columns.IDENTITY))

    @property
    def log_importance_weights(self) -> torch.Tensor:
        """The log importance weight of each trace, [traces]."""
        return self._decoder.weights(0, len(self))

    @property
    def traces(self) -> list[Trace]:
        """A `Trace` for each trace, on the CPU. This view is far slower than the others."""
        return self._decoder.traces(self.sources.tolist())

    @property
    def sub_batches(self) -> list[SubBatch]:
        """A `SubBatch` for each structure, in order of first occurrence. All values within a
        sub-batch stack into tensors."""
        grouping = self._grouping()
        return [SubBatch(grouping, number) for number in range(len(grouping.counts))]

    def by_family(
        self, addresses: Addresses | None = None, *, kind: str = CONTROLLED
    ) -> list[FamilyBatch]:
        """Returns the variables in one `FamilyBatch` for each distribution family, dtype and shape.

        There are few groups however many addresses there are, so this is the quickest view to train
        on.

        Args:
            addresses: A dataset's `addresses` or a list of addresses. The index of an address in it
                is its id in `address_ids`. Give the same for training and validation.
            kind: "controlled" for the controlled choices, or "observed" for the observations.
        """
        return by_family(self._decoder, addresses, kind)

    def padded(self, key: str, fill: Any = 0) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns values of differing lengths as one tensor, [traces, ...], together with a mask.

        The mask has the same shape, and is false in the padding. A trace without the key is all
        padding.

        Args:
            key: An address, or a name that only one variable of each trace has.
            fill: The value of the padding.
        """
        return masks.padded(self._decoder, key, fill)

    def by_address(self, kind: str = CONTROLLED) -> dict[str, AddressBatch]:
        """Returns an `AddressBatch` for each address, in order of first occurrence.

        Args:
            kind: Which variables to gather: "controlled", "uncontrolled", "observed", "tag" or
                "result".
        """
        return by_address(self._decoder, kind)

    def packed(self, addresses: Addresses | None = None) -> Packed:
        """Returns all controlled choices as the flat tensors of a `Packed`, trace after trace.

        Args:
            addresses: A dataset's `addresses` or a list of addresses. The index of an address in it
                is its id in `address_ids`. Give the same for training and validation. Without it,
                using the ids raises a ValueError.
        """
        return pack(self._decoder, addresses)

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> Batch:
        """Returns a batch that gives its tensors on a device.

        The latents and observations move now, as a few tensors, and the rest when it is asked for.

        Args:
            device: The device to move to.
            non_blocking: Whether to copy asynchronously, as for `Tensor.to`.
        """
        target = torch.device(device)
        if target.type == "cpu":
            return self if self._decoder.device is None else self._copy(None)
        return self._staged(target, lambda tensor: to_device(tensor, target, non_blocking))

    def pin_memory(self) -> Batch:
        """Returns a batch in pinned memory, which `to` can move without blocking. Without CUDA it
        returns this batch."""
        return self._staged(None, torch.Tensor.pin_memory) if torch.cuda.is_available() else self

    def _copy(self, device: torch.device | None) -> Batch:
        return Batch(self._decoder.rows, self._indices, self._sources, self.skipped, device)

    def _grouping(self) -> Grouping:
        if self._grouped is None:
            self._grouped = Grouping(self._decoder)
        return self._grouped

    def _staged_tensors(self) -> dict[str | None, torch.Tensor]:
        return self._grouping().decoder.staged

    def _staged(
        self, device: torch.device | None, move: Callable[[torch.Tensor], torch.Tensor]
    ) -> Batch:
        """Returns a copy of the batch whose latents and observations have gone through `move`."""
        grouping = self._grouping()
        decoder, tensors = grouping.decoder, self._staged_tensors()
        if not tensors:
            tensors = {key: decoder.stack(key, 0, len(self)) for key in decoder.shared_places()}
            tensors[None] = torch.from_numpy(np.frombuffer(grouping.floats, np.float32).copy())
        moved = self._copy(device)
        moved._staged_tensors().update({key: move(tensor) for key, tensor in tensors.items()})
        return moved

    def __reduce__(self) -> tuple[Any, ...]:
        rows = pickling.flatten(self._decoder.rows)
        return _arrive, (rows, self._indices, self._sources, self.skipped)

    def __repr__(self) -> str:
        device = f", on {self._decoder.device}" if self._decoder.device else ""
        mean_length = self._decoder.rows.structures()["length"].sum() / max(len(self), 1)
        return (
            f"<Batch of {len(self)} traces in {len(self.sub_batches)} sub-batches, "
            f"mean length {mean_length:.1f}{device}>"
        )


def reweighted_rows(batch: Batch, rows: np.ndarray, log_weights: Any = 0.0) -> Batch:
    """Returns a batch of some rows of another, with other importance weights."""
    taken = batch._decoder.rows.take(rows)
    weights = np.zeros(len(rows)) + np.asarray(log_weights)
    taken.pieces[0][0][columns.WEIGHT] = columns.make_column(weights, [8])
    return Batch(taken, batch.indices[rows])


def joined(batches: Sequence[Batch]) -> Batch:
    """Returns the traces of some batches as one batch, numbered from zero."""
    rows = unite([batch._decoder.rows for batch in batches])
    return Batch(rows, np.arange(rows.count))


def make_ahead(batches: Sequence[Batch], keys: Sequence[str], asked: set[str]) -> None:
    """Stacks some keys for several batches at once, which is quicker than for each by itself.

    Args:
        keys: The addresses or names to stack.
        asked: The batches add to this set the keys that they are later asked for.
    """
    decoders = [batch._decoder for batch in batches]
    for decoder in decoders:
        decoder.asked = asked
    if not keys:
        return
    whole = BatchDecoder(Rows.join([decoder.rows for decoder in decoders]))
    edges = [0, *accumulate(map(len, batches))]
    for key in keys:
        # If the key doesn't stack for all these batches, each makes it or raises when it is asked.
        # The loop may take one batch in inference mode, and train on the next.
        with suppress(KeyError, TypeError, TraceStoreError), torch.inference_mode(False):
            values = whole.stack(key, 0, edges[-1])
            if len(decoders) == 1:
                decoders[0].ready[key] = values
                continue
            array = values.numpy()
            for decoder, (start, stop) in zip(decoders, pairwise(edges)):
                decoder.ready[key] = torch.from_numpy(array[start:stop])


def collate(items: Batch | Iterable[Trace]) -> Batch:
    """Returns a batch of some traces. Give it to a DataLoader as its `collate_fn`.

    `items` is any list of traces, or a batch that the dataset has already made.
    """
    if isinstance(items, Batch):
        return items
    traces = list(items)
    if not traces:
        raise ValueError("there are no traces to collate")
    return batch_of(traces, [-1] * len(traces))


def batch_of(traces: Sequence[Trace], indices: Sequence[int], skipped: int = 0) -> Batch:
    """Packs some traces into a batch, in which they have these indices."""
    packer = Packer()
    for number, trace in enumerate(traces):
        if not isinstance(trace, Trace):
            raise TypeError(f"expected traces, not a {type(trace).__name__}")
        packer.add(trace, *(columns.parse_id(trace.id) if trace.id else (0, number, None)))
    rows = packer.finish()
    return Batch(rows, indices, [trace.source for trace in traces], skipped)


def _arrive(rows: tuple[Any, ...], *details: Any) -> Batch:
    """Rebuilds a batch that was pickled."""
    return Batch(pickling.unflatten(*rows), *details)
