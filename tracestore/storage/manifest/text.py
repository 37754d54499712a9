"""Puts a manifest together from pieces of JSON that are kept from one append to the next.

A reader that can't list the folder needs the whole manifest, so every append writes it. With the
pieces at hand that costs no more than a copy.
"""

from __future__ import annotations

import json
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import xxhash

from tracestore.lazy import cached_property
from tracestore.storage.checksummed_json import FORMAT_VERSION
from tracestore.storage.manifest.records import Job
from tracestore.trace import limits

#: A manifest begins with these bytes, and then has its checksum.
START = b'{"format":%d,"checksum":"' % FORMAT_VERSION
CHECKSUM_END = len(START) + 16


@dataclass(frozen=True)
class SitesText:
    """The JSON of an address dictionary.

    Attributes:
        ordered, strings: The sites in order, and each as a JSON string.
    """

    sites: frozenset[bytes] = frozenset()
    ordered: list[bytes] = field(default_factory=list)
    strings: list[bytes] = field(default_factory=list)

    @cached_property
    def text(self) -> bytes:
        return b",".join(self.strings)

    def updated(self, sites: frozenset[bytes]) -> SitesText:
        """Returns the text of another set of sites. If it contains the present set, only the new
        sites are encoded."""
        if sites is self.sites:
            return self
        if not self.sites or not self.sites <= sites:
            return SitesText(sites, every := sorted(sites), _strings(every))
        new = sorted(sites - self.sites)
        places = [bisect_left(self.ordered, site) for site in new]
        ordered = _inserted(self.ordered, places, new)
        return SitesText(sites, ordered, _inserted(self.strings, places, _strings(new)))


def manifest_text(jobs: Sequence[Job], sites: SitesText) -> bytes:
    """Returns the bytes that sealing `summary_to_json` would give."""
    finished = [job.texts for job in jobs if job.shelves is not None]
    begun = [job.texts for job in jobs if job.shelves is None]

    def body(spelling: int) -> list[bytes]:
        done, plans = (b",".join([each[spelling] for each in own]) for own in (finished, begun))
        unfinished = [b'],"unfinished":[', plans] if begun else []
        return [b'{"jobs":[', done, b'],"sites":[', sites.text, *unfinished, b"]}"]

    checksum = xxhash.xxh3_64()
    for piece in body(1):
        checksum.update(piece)
    data = b"".join([START, checksum.hexdigest().encode(), b'","body":', *body(0), b"}\n"])
    limits.check("the size of the manifest in bytes", len(data), limits.RECORD_BYTES)
    return data


def _strings(sites: list[bytes]) -> list[bytes]:
    """Returns each site as a JSON string."""
    lines = json.dumps(list(map(bytes.decode, sites)), separators=("\n", ":"))
    return lines[1:-1].encode().splitlines()


def _inserted(old: list[bytes], places: Iterable[int], new: Iterable[bytes]) -> list[bytes]:
    """Puts each new item before the old one at its place. The places ascend."""
    merged, start = list[bytes](), 0
    for place, item in zip(places, new):
        merged += old[start:place]
        merged.append(item)
        start = place
    merged += old[start:]
    return merged
