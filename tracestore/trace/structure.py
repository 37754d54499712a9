"""The digests that decide which traces stack."""

from __future__ import annotations

from collections.abc import Iterable

import xxhash

from tracestore.trace.site import CONTROLLED, OBSERVED, Site


def structure_digest(sites: Iterable[Site]) -> bytes:
    """16 bytes for the controlled choices in order: addresses, families, dtypes and shapes."""
    return xxhash.xxh3_128_digest(b"".join([s.signature for s in sites if s.kind == CONTROLLED]))


def observations_digest(sites: Iterable[Site]) -> bytes:
    """8 bytes for the observations in order: addresses, dtypes and shapes."""
    return xxhash.xxh3_64_digest(b"".join([s.signature for s in sites if s.kind == OBSERVED]))
