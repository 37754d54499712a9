"""Computes the hashes that tell which traces can be stacked into tensors."""

from __future__ import annotations

from collections.abc import Iterable

import xxhash

from tracestore.trace.site import CONTROLLED, OBSERVED, Site


def structure_digest(sites: Iterable[Site]) -> bytes:
    """Returns a 16-byte hash of the controlled choices' addresses, families, dtypes and shapes."""
    return xxhash.xxh3_128_digest(b"".join([s.signature for s in sites if s.kind == CONTROLLED]))


def observations_digest(sites: Iterable[Site]) -> bytes:
    """Returns an 8-byte hash of the observations' addresses, dtypes and shapes, in order."""
    return xxhash.xxh3_64_digest(b"".join([s.signature for s in sites if s.kind == OBSERVED]))
