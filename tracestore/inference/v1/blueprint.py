"""Decides from a dataset which layers a network of version 1 needs, and how to scale its inputs.

The resulting blueprint holds only plain data and tensors, so it is saved with the weights.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import tracestore as ts
from tracestore.inference.v1.priors import HeadKey, V1Prior, as_prior, stand_in
from tracestore.loading.dataset import sample_of
from tracestore.messages import quoted

logger = logging.getLogger(__name__)

#: The scaling of observations is fitted to about this many numbers, from at least this many traces.
_NUMBERS, _FEWEST_TRACES = 50_000_000, 1000
#: An observation of two or more dimensions and more elements than this is an image or a volume.
_LARGEST_VECTOR = 256


@dataclass(frozen=True)
class V1Observation:
    """Describes one observation of a network of version 1.

    Attributes:
        shape: The shape of a value, with None for each side that differs between traces.
        required: Whether every trace has the observation, and its values vary.
        integer: Whether its dtype is an integer or boolean one.
        centre, scale: A value is scaled to (value - centre) / scale. The centre is NaN at elements
            that a Pyro model always masks.
    """

    address: str
    name: str | None
    shape: tuple[int | None, ...]
    required: bool
    integer: bool
    centre: Tensor
    scale: Tensor

    @property
    def layout(self) -> str:
        """The kind of encoder that suits the observation: "vector", "grid" or "sequence"."""
        return _layout(self.shape)


@dataclass(frozen=True)
class Range:
    """The least and greatest values of a choice that was stored without a prior.

    The bounds are given for each element, or for all elements together if the shape varies.
    """

    low: Tensor
    high: Tensor
    integer: bool


@dataclass(frozen=True)
class V1Blueprint:
    """Everything that decides the layers of a network of version 1.

    Attributes:
        addresses, proposed: The addresses of the controlled choices, and whether the network
            proposes each one.
        order: The addresses in execution order. It is empty if the traces differ in their choices.
        heads: The key of each proposal head.
        ranges: By address, the range of each choice that was stored without a prior.
    """

    width: int
    addresses: list[str]
    proposed: list[bool]
    order: list[str]
    heads: list[HeadKey]
    ranges: dict[str, Range]
    observations: list[V1Observation]


def make_blueprint(
    dataset: ts.OfflineDataset, width: int, infer: Collection[str] | None
) -> V1Blueprint:
    """Returns a dataset's blueprint. `width` and `infer` are as for `InferenceNetwork`."""
    choices, observed = _variants(dataset, "controlled"), _variants(dataset, "observed")
    if not len(dataset) or not choices or not observed:
        lack = "traces" if not len(dataset) else "observations" if choices else "controlled choices"
        raise ValueError(f"{dataset!r} has no {lack}, so there is nothing to learn")
    keys = {address: {address, forms[0].name} for address, forms in choices.items()}
    for key in sorted(set(infer or ()).difference(*keys.values())):
        raise ValueError(f"infer names {key!r}, which isn't among the choices {quoted(choices)}")
    proposed = {a: forms for a, forms in choices.items() if infer is None or keys[a] & set(infer)}
    bare = [
        address
        for address, forms in proposed.items()
        if any(not form.family for form in forms) and not any(f.dtype.is_complex for f in forms)
    ]
    ranges = {
        address: Range(found.min.nan_to_num(), found.max.nan_to_num(), _whole(choices[address]))
        for address, found in (dataset.statistics(bare) if bare else {}).items()
    }
    heads, refused = _head_keys(dataset, {a: f for a, f in proposed.items() if a not in ranges})
    for address, found in ranges.items():
        zeros = (torch.zeros(1, *form.shape) for form in choices[address])
        heads.update(prior.key for each in zeros if (prior := stand_in(each, each, found.integer)))
    if not heads:
        raise ValueError(f"the network can propose none of the choices {quoted(proposed)}")
    if refused:
        shown = quoted(f"{address} ({family})" for address, family in refused.items())
        logger.warning("the network can't propose %s, which come from the prior", shown)
    chosen = [address in proposed and address not in refused for address in choices]
    order, observations = _fixed_order(dataset, len(choices)), _describe(dataset, observed)
    return V1Blueprint(width, list(choices), chosen, order, sorted(heads), ranges, observations)


def stored_prior(group: Any, shape: torch.Size) -> V1Prior | None:
    """Returns the prior of a group from `by_family`, or None if no head can propose for it."""
    try:
        return as_prior(group.distribution, shape)
    except (ts.UnknownFamilyError, ts.NotStackableError):
        return None


def as_real(values: Tensor) -> Tensor:
    return torch.view_as_real(values) if values.is_complex() else values


def _variants(dataset: ts.OfflineDataset, kind: str) -> dict[str, list[Any]]:
    """Returns, for each address of one kind, the records of its families, dtypes and shapes."""
    found = {
        address: [form for form in entry.variants or [entry] if form.kind == kind]
        for address, entry in dataset.addresses.items()
    }
    return {address: forms for address, forms in found.items() if forms}


def _whole(forms: list[Any]) -> bool:
    return not any(form.dtype.is_floating_point or form.dtype.is_complex for form in forms)


def _fixed_order(dataset: ts.OfflineDataset, addresses: int) -> list[str]:
    first = dataset[0]
    order = [variable.address for variable in first.variables_controlled]
    if len(order) < addresses or len(dataset.filter(structure=first.structure_hash)) < len(dataset):
        return []
    return order


def _head_keys(
    dataset: ts.OfflineDataset, choices: dict[str, list[Any]]
) -> tuple[set[HeadKey], dict[str, str | None]]:
    """Returns the keys of the needed heads, and the family of each address that has no head.

    Only a distribution object knows its support. So this reads batches until it has seen each
    combination of family, dtype and shape.
    """
    waiting: dict[tuple[Any, ...], list[str]] = {}
    for address, forms in choices.items():
        for form in forms:
            if math.prod(form.shape):
                key = form.family, form.dtype, form.shape, *form.parameters.items()
                waiting.setdefault(key, []).append(address)
    keys, refused = set[HeadKey](), dict[str, str | None]()
    if not waiting:
        return keys, refused
    for batch in _batches(dataset, 256):
        for group in batch.by_family():
            dtype, shape = group.values.dtype, group.values.shape[1:]
            form_key = group.family, dtype, shape, *group.parameters.items()
            if addresses := waiting.pop(form_key, []):
                if prior := stored_prior(group, shape):
                    keys.add(prior.key)
                else:
                    refused.update(dict.fromkeys(addresses, group.family))
        if not waiting:
            break
    return keys, refused


def _describe(dataset: ts.OfflineDataset, observed: dict[str, list[Any]]) -> list[V1Observation]:
    size = sum(max(math.prod(form.shape) for form in forms) for forms in observed.values())
    wanted = max(_NUMBERS // max(size, 1), _FEWEST_TRACES)
    share = min(wanted / len(dataset), 1)
    part = dataset if share == 1 else sample_of(dataset, share)
    statistics = part.statistics(list(observed))
    sample = next(_batches(part, min(_FEWEST_TRACES, _NUMBERS // 10 // max(size, 1) + 16)))
    groups, described = sample.by_address("observed"), []
    for address, forms in observed.items():
        if len({len(form.shape) for form in forms}) > 1:
            raise ValueError(f"the observation {address!r} differs in its number of dimensions")
        sides = zip(*(form.shape for form in forms))
        shape = tuple(each[0] if len(set(each)) == 1 else None for each in sides)
        found = statistics[address]
        centre, scale = _scaling(found, shape, groups.get(address))
        if forms[0].dtype.is_complex:  # The statistics describe only the magnitude.
            shape, centre, scale = (*shape, 2), torch.zeros(()), found.max.nan_to_num().max()
        dtype = torch.float64 if any(form.dtype.itemsize > 4 for form in forms) else torch.float32
        scale = scale.to(dtype).where(scale > 0, 1)
        required = found.count == len(part) and bool((found.std > 0).any())
        about = address, forms[0].name, shape, required, _whole(forms)
        described.append(V1Observation(*about, centre.to(dtype), scale))
    return described


def _scaling(found: Any, shape: tuple[int | None, ...], group: Any) -> tuple[Tensor, Tensor]:
    """Returns an observation's centre and scale, from its statistics and a sample of its values.

    A vector has a centre and a scale for each element. Any other observation has a single pair,
    because the spread of a pixel that is rarely lit can't be estimated.
    """
    centre, scale = found.mean.nan_to_num(), found.std.nan_to_num()
    pooled = _layout(shape) != "vector"
    if pooled:
        centre, scale = centre.mean(), (scale.square().mean() + centre.var(correction=0)).sqrt()
    if group is None:
        return centre, scale
    if not any(each.is_complex() for each in group.values[:1]):
        values = group.values
        values = torch.cat([v.flatten() for v in values]) if pooled else torch.stack(list(values))
        values = values[:: len(values) // 100_000 + 1].double().nan_to_num()
        if len(values) >= 20:
            # Outliers dominate the moments of a heavy tail, but not its quartiles.
            low, median, high = values.quantile(values.new_tensor([0.25, 0.5, 0.75]), 0)
            heavy = (high > low) & (scale > 2 * (high - low))
            centre, scale = median.where(heavy, centre), (high - low).where(heavy, scale)
    if None not in shape and not (counted := group.parts[0].mask.any(0)).all():
        counted = counted.reshape(counted.shape + (1,) * (len(shape) - counted.ndim))
        centre = centre.where(counted, math.nan)
    return centre, scale


def _layout(shape: tuple[int | None, ...]) -> str:
    sides = [side for side in shape if side is not None]
    if len(sides) < len(shape):
        return "sequence"
    return "grid" if len(sides) > 1 and math.prod(sides) > _LARGEST_VECTOR else "vector"


def _batches(dataset: ts.OfflineDataset, size: int) -> Iterator[ts.Batch]:
    """Returns the same batches on every rank, since all ranks must build the same network."""
    return iter(ts.make_loader(dataset, size, rank=0, world_size=1))
