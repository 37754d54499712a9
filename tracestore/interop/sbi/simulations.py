"""Presents a dataset as sbi's pairs of parameters `theta` and data `x`."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from tracestore.errors import NotStackableError
from tracestore.loading.batch.batch import Batch
from tracestore.loading.dataset import OfflineDataset
from tracestore.loading.loader import make_loader
from tracestore.trace.site import CONTROLLED, TAG, Site

#: theta and x, as float32 tensors with a row for each simulation.
Pairs = tuple[torch.Tensor, torch.Tensor]
#: The mean and the standard deviation of each element.
Moments = tuple[torch.Tensor, torch.Tensor]

_PILOT_ROWS, _FEWEST_PILOT_ROWS, _PILOT_BYTES = 10_000, 20, 4 << 20
# This must differ from users' seeds. A training part that was split with the same seed would have
# no traces on the validation side.
_SPLIT_SEED = 0x5B1_5B1


@dataclass(frozen=True)
class Simulations:
    """Reads theta and x from a dataset.

    Attributes:
        theta, x: Addresses or names. The values of several are flattened and concatenated.
    """

    dataset: OfflineDataset
    theta: tuple[str, ...]
    x: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.dataset)

    def identity(self) -> tuple[Any, ...]:
        """Returns a key that is equal for the same simulations, even after reopening them."""
        return self.dataset._source.fingerprint, self.theta, self.x

    def pairs(self, batch: Batch) -> Pairs:
        """Returns a batch's theta and x, as float32 tensors of shape [batch, ...]."""
        return _values(batch, self.theta), _values(batch, self.x)

    def scan(self) -> Iterator[tuple[Pairs, torch.Tensor]]:
        """Yields all pairs with their log importance weights, in batches of a bounded size."""
        shapes = set()
        for batch in self.dataset._source.scan():
            pairs = self.pairs(batch)
            shapes.add(tuple(each.shape[1:] for each in pairs))
            if len(shapes) > 1:
                shown = " and ".join(f"{list(theta)}, {list(x)}" for theta, x in shapes)
                raise NotStackableError(f"sbi needs theta and x of one shape each, not {shown}")
            yield pairs, batch.log_importance_weights

    def loader(self, batch_size: int, options: Mapping[str, Any]) -> Any:
        """Returns a loader of pairs, shuffled by torch's global generator as in sbi."""
        seed = int(torch.randint(1 << 62, ()))
        # sbi trains in one process, even under SLURM.
        options = {"seed": seed, "rank": 0, "world_size": 1, **options}
        return make_loader(self.dataset, batch_size, transform=self.pairs, **options)

    def pilot(self) -> Pairs:
        """Returns a small random sample, from which sbi builds its network."""
        row_bytes = sum(each.nbytes for each in self.pairs(self.dataset.__getitems__([0])))
        rows = min(max(_PILOT_BYTES // row_bytes, _FEWEST_PILOT_ROWS), _PILOT_ROWS)
        return next(iter(self.loader(rows, {})))

    def valid(self) -> Simulations:
        """Returns the simulations whose x has no NaN or infinity."""
        return replace(self, dataset=self.dataset.filter(where=dict.fromkeys(self.x, _is_finite)))

    def split(self, validation_fraction: float) -> list[Simulations]:
        """Returns a training and a validation part. A trace is in the same part in every round."""
        fractions = [1 - validation_fraction, validation_fraction]
        parts = self.dataset.split(fractions, _SPLIT_SEED)
        return [replace(self, dataset=part) for part in parts]

    def moments(self) -> list[Moments]:
        """Returns the mean and standard deviation of theta, and those of x."""
        found = self.dataset.statistics([*self.theta, *self.x])
        return [
            (_join([found[k].mean[None] for k in keys]), _join([found[k].std[None] for k in keys]))
            for keys in (self.theta, self.x)
        ]

    def other_choices(self) -> list[str]:
        """Returns the addresses of the controlled choices that aren't part of theta."""
        return [
            address
            for address, about in self.dataset.addresses.items()
            if address not in self.theta
            and any(each.kind == "controlled" for each in about.variants or [about])
        ]

    def factors(self) -> list[str]:
        """Returns the addresses at which the model itself adds to the weights."""
        sites = self.dataset._source.store.site_table.sites
        return sorted({site.address for site in sites if _is_factor(site)})


def _is_factor(site: Site) -> bool:
    """Returns whether a site is a factor of Pyro's or pyprob's, or a choice that Pyro scaled."""
    notes = dict(site.notes)
    if site.kind != TAG:
        return site.kind == CONTROLLED and "scale" in notes
    pyro_role = json.loads(notes["pyro"][1]).get("role") if "pyro" in notes else None
    return pyro_role == "factor" or "log_prob" in notes


def _values(batch: Batch, keys: tuple[str, ...]) -> torch.Tensor:
    columns = [batch[key] for key in keys]
    for key, column in zip(keys, columns):
        if not isinstance(column, torch.Tensor) or column.is_complex():
            raise NotStackableError(f"sbi needs real numbers of one shape, which {key!r} isn't")
    return _join([column.float() for column in columns])


def _join(columns: list[torch.Tensor]) -> torch.Tensor:
    """Flattens and concatenates [batch, ...] tensors. A single one keeps its shape, as images must.

    A single scalar becomes [batch, 1].
    """
    if len(columns) == 1 and columns[0].ndim > 1:
        return columns[0]
    return torch.cat([column.reshape(len(column), -1) for column in columns], 1)


def _is_finite(value: Any) -> bool:
    return bool(torch.as_tensor(value, dtype=torch.float32).isfinite().all())
