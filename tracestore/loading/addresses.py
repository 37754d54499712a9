"""What a dataset knows of its addresses without reading a trace."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from typing import Any

import torch

from tracestore.storage.columnar.site_table import SiteTable
from tracestore.trace import forms
from tracestore.trace.site import Site


@dataclass(frozen=True)
class Address:
    """An address, and what is stored at it. A field is None where traces disagree on it.

    Attributes:
        id: Its place among the dataset's addresses, which are in alphabetical order.
        kind: "controlled", "uncontrolled", "observed", "tag" or "result".
        family: The name of the distribution's class; None if no distribution is stored.
        dtype, shape: Those of one trace's value; None for text and other JSON.
        parameters: The shape of each of the distribution's tensors, such as {"probs": (3,)}.
        variants: Where traces disagree, each of the forms that occur; otherwise empty.
    """

    address: str
    id: int
    name: str | None
    kind: str | None
    family: str | None
    dtype: torch.dtype | None
    shape: tuple[int, ...] | None
    parameters: dict[str, tuple[int, ...]] | None
    variants: tuple[Address, ...] = ()


def describe_addresses(site_table: SiteTable) -> dict[str, Address]:
    """Returns an `Address` for each address in a site table."""
    described = {}
    for number, address in enumerate(site_table.addresses):
        variants: list[Address] = []
        by_shape: dict[Any, list[Address]] = {}  # An address may have thousands of lengths.
        for site in site_table.by_address.get(address, ()):
            variant = _describe(site_table.sites[site], number)
            if variant not in (alike := by_shape.setdefault(variant.shape, [])):
                alike.append(variant)
                variants.append(variant)
        if len(variants) > 1:
            agreed = {
                f.name: _agreed(getattr(v, f.name) for v in variants) for f in fields(Address)
            }
            described[address] = replace(Address(**agreed), variants=tuple(variants))
        elif variants:
            described[address] = variants[0]
    return described


def _describe(site: Site, number: int) -> Address:
    array = site.value != forms.JSON
    return Address(
        site.address,
        number,
        site.name,
        site.kind,
        site.distribution[1] if site.distribution else None,
        getattr(torch, site.value[1]) if array else None,
        site.value[2] if array else None,
        {path: form[2] for path, form in forms.walk(site.distribution) if form[0] in forms.ARRAYS},
    )


def _agreed(values: Iterable[Any]) -> Any:
    """Returns the value that all the items have, or None if they differ."""
    first, *others = values
    return first if all(other == first for other in others) else None
