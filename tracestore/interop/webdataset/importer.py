"""Imports WebDataset shards. Each shard becomes one shelf."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tracestore.damage import reporting_damage
from tracestore.errors import CorruptDatasetError, TraceStoreError
from tracestore.interop.inputs import digests_of
from tracestore.interop.options import FieldSelection
from tracestore.interop.webdataset import foreign, native, tar
from tracestore.interop.webdataset.listing import Listing, Shard
from tracestore.interop.webdataset.tar import Sample
from tracestore.jobs.importing import Start, pack_runs
from tracestore.storage import checksummed_json
from tracestore.storage.columnar import columns
from tracestore.storage.columnar.rows import Rows
from tracestore.trace.trace import Trace

#: A name in an option must occur within this many samples, or it is taken for a mistake.
_PREVIEW = 10_000
_OPENING_THREADS = 8


class WebDatasetImporter:
    """Imports the shards of a listing. It implements `jobs.importing.FileImporter`.

    The constructor opens every shard and tries the options on the first samples, so mistakes are
    found before anything is written.

    Args:
        fields: The user's choice of members, names and latents.
        integers: The addresses of the latents that the destination already holds as int64.
    """

    def __init__(self, listing: Listing, fields: FieldSelection, integers: Collection[str]) -> None:
        self._integers = integers
        self._shards, self._info, self._fields = listing.shards, listing.info, fields
        archives = Counter(file for shard in self._shards for file in shard.archives.values())
        [(file, times)] = archives.most_common(1)
        if times > 1:
            raise ValueError(f"{file} is listed {times} times")
        with ThreadPoolExecutor(_OPENING_THREADS) as pool:
            self._digests = list(pool.map(_digest, self._shards))
            self._checksums = list(pool.map(_checksum, self._shards))
        firsts: dict[tuple[str, str], Shard] = {}
        taken: set[str] = set()
        for part, shard in enumerate(self._shards):
            digest, checksum = self._digests[part], self._checksums[part]
            if (first := firsts.setdefault((digest, checksum), shard)) is not shard:
                raise ValueError(f"{_where(shard)} is a copy of {_where(first)}; leave one out")
            if digest in taken:  # Another shard differs from this one only in its middle.
                self._digests[part] = checksummed_json.digest([digest, checksum])
            taken.add(digest)
        self.source = checksummed_json.digest(self._digests)
        self.options: dict[str, Any] = {"format": "webdataset", **fields.to_json()}
        self.metadata = listing.metadata
        self.counts = [shard.length for shard in self._shards]
        self._preview()

    def start(self, part: int) -> Start | None:
        for _, identity in self._identified(part):
            return Start(_where(self._shards[part]), *identity)
        return None

    def name(self, part: int) -> str:
        return " ".join(file.name for file in self._shards[part].archives.values())

    def checksum(self, part: int) -> str:
        return self._checksums[part]

    def head(self, part: int, count: int) -> Rows:
        return next(pack_runs(itertools.islice(self._identified(part), count)))

    def read(self, part: int) -> Iterator[Rows]:
        return pack_runs(self._identified(part))

    def _identified(self, part: int) -> Iterator[tuple[Trace, tuple[int, int, int | None]]]:
        """Yields each trace of a shard with the parts of its id. An exported id is kept."""
        origin = int(checksummed_json.digest([self._digests[part], self.options]), 16)
        traces = self._traces(
            self._shards[part], foreign.SampleDecoder(self._fields, self._integers)
        )
        return (
            (trace, (origin, row, None) if trace.id is None else columns.parse_id(trace.id))
            for row, trace in enumerate(traces)
        )

    def _preview(self) -> None:
        """Decodes samples until every name in the options has occurred, or else raises."""
        fields, count = self._fields, 0
        decoder = foreign.SampleDecoder(fields, self._integers)
        for _ in (trace for shard in self._shards for trace in self._traces(shard, decoder)):
            if (count := count + 1) == _PREVIEW or not fields.unmatched(decoder.kept):
                break
        if not count:
            raise TraceStoreError(
                "the shards hold no samples; the members of one are named KEY.TYPE, as in 001.npy"
            )
        fields.require_matches(decoder.kept, decoder.present, f"the first {count:,} samples have")

    def _traces(self, shard: Shard, decoder: foreign.SampleDecoder) -> Iterator[Trace]:
        """Yields a shard's traces, and raises if their number isn't what the info file says."""
        fields, count, where = self._fields, 0, _where(shard)
        for sample in _samples(shard, decoder):
            count += 1
            if fields.select or native.RECORD not in sample.members:
                with reporting_damage(where):
                    trace = decoder.decode(sample)
            elif fields.rename or fields.latents:
                raise ValueError(
                    f"{where} was exported by tracestore, and its traces come back as they were; "
                    "rename and latents apply only to members named with select (--select)"
                )
            else:
                with reporting_damage(f"{where}: the sample {sample.key}"):
                    trace = native.decode(sample.members)
                    columns.parse_id(trace.id or "")
            yield trace
        if shard.length not in (None, count):
            raise CorruptDatasetError(
                f"{where} holds {count:,} samples, but {self._info} says {shard.length:,}"
            )


def _where(shard: Shard) -> str:
    return " and ".join(map(str, shard.archives.values()))


def _digest(shard: Shard) -> str:
    """Returns a hash of a shard's names, sizes and ends, on which its traces' ids depend.

    It ignores the middle, so an import that stopped at a bad sample continues once that is
    corrected.
    """
    return checksummed_json.digest(
        {k: [f.name, tar.fingerprint(f)] for k, f in shard.archives.items()}
    )


def _checksum(shard: Shard) -> str:
    """Returns a hash of all of a shard's bytes."""
    return digests_of(shard.archives.items()).together


def _samples(shard: Shard, decoder: foreign.SampleDecoder) -> Iterator[Sample]:
    """Yields a shard's samples, joining the archives if each data key has its own.

    In that case, the data key is put before the names of its archive's members.
    """

    def read(data_key: str) -> Iterator[Sample]:
        prefix = f"{data_key}." if data_key else ""
        for key, members in tar.read_samples(
            shard.archives[data_key], lambda suffix: decoder.wants(prefix + suffix)
        ):
            yield Sample(key, {prefix + suffix: data for suffix, data in members.items()})

    for parts in itertools.zip_longest(*map(read, shard.archives)):
        if len({part and part.key for part in parts}) > 1:
            found = ", ".join(
                f"{file} has {repr(part.key) if part else 'ended'}"
                for file, part in zip(shard.archives.values(), parts)
            )
            raise CorruptDatasetError(f"the data keys must have the same samples in order: {found}")
        yield Sample(parts[0].key, {s: data for part in parts for s, data in part.members.items()})
