"""Exports WebDataset shards: first a plan, then the shards in any order, then the info files.

Each step can be repeated, so running the export again finishes an interrupted one.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tracestore.errors import CorruptDatasetError, JobConflictError
from tracestore.interop.inputs import Input
from tracestore.interop.webdataset import native, tar
from tracestore.interop.webdataset.listing import (
    INFO,
    METADATA,
    PLAN,
    WDINFO,
    read_object,
    splits_of,
)
from tracestore.jobs.executors.engine import Engine, advance
from tracestore.loading.dataset import OfflineDataset
from tracestore.storage import checksummed_json
from tracestore.storage.fs import atomic

_SHARD_TRACES, _SHARD_BYTES = 10_000, 10**9
_READ_TRACES, _READ_BYTES = 256, 32 << 20
_PROBES = 8


@dataclass(frozen=True)
class _Shards:
    """Writes the shards of one export. It is pickled, so that any worker can write any shard.

    Attributes:
        stems: The file name, without its extension, of the member for each address.
        length: The number of traces in a shard.
        step: The number of traces that are read at a time.
    """

    dataset: OfflineDataset
    stems: dict[str, str]
    folder: Path
    split: str
    length: int
    compress: bool
    step: int

    def __len__(self) -> int:
        return -(-len(self.dataset) // self.length)

    def path(self, number: int) -> Path:
        return self.folder / f"{self.split}-{number:06d}.tar{'.gz' * self.compress}"

    def indices(self, number: int) -> range:
        return range(len(self.dataset))[number * self.length : (number + 1) * self.length]

    def write(self, number: int) -> None:
        with atomic.publishing(self.path(number)) as temporary:
            tar.write_samples(temporary, self._samples(self.indices(number)), self.compress)

    def _samples(self, indices: range) -> Iterator[tuple[str, dict[str, bytes]]]:
        for start in range(0, len(indices), self.step):
            batch = self.dataset.__getitems__(list(indices[start : start + self.step]))
            if batch.skipped:
                raise CorruptDatasetError("the dataset is damaged; run `tracestore repair` first")
            for trace in batch.traces:
                yield str(trace.id), native.encode(trace, self.stems)
            advance(len(batch))


def export_shards(
    dataset: OfflineDataset,
    folder: Path,
    split: str,
    num_traces_per_file: int | None,
    compress: bool,
    engine: Engine,
) -> list[Path]:
    """Writes the shards of a split that `folder` still lacks, and returns the paths of all."""
    site_table = dataset._source.store.site_table
    sites = [site_table.site(number) for number in range(len(site_table.texts))]
    stems = native.member_names(sites)
    probes = range(0, len(dataset), -(-len(dataset) // _PROBES))
    samples = [native.encode(dataset[index], stems) for index in probes]
    size = sum(1024 + len(data) for sample in samples for data in sample.values()) // len(samples)
    length = num_traces_per_file or min(max(_SHARD_BYTES // size, 1), _SHARD_TRACES)
    step = min(max(_READ_BYTES // size, 1), _READ_TRACES)
    shards = _Shards(dataset, stems, folder, split, length, compress, step)

    _claim_split(shards)
    missing = [number for number in range(len(shards)) if not shards.path(number).exists()]
    engine.expect(len(dataset), len(dataset) - sum(len(shards.indices(n)) for n in missing))
    engine.run(shards.write, missing, lambda result: None)
    with atomic.advisory_lock(folder / INFO, wait=10):
        _write_info_files(shards, native.possible_members(sites, stems))
    own = re.compile(rf"\.{re.escape(split)}-[0-9]+\.tar(\.gz)?\.[0-9a-f]+\.tmp")
    for leftover in folder.iterdir():
        if own.fullmatch(leftover.name):
            leftover.unlink(missing_ok=True)
    return [shards.path(number) for number in range(len(shards))]


def _claim_split(shards: _Shards) -> None:
    """Stores the export's plan, and raises if the folder has another export of this split.

    After this, any shard of the split that exists is known to belong to this export.
    """
    folder, split = shards.folder, shards.split
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file; shards are exported to a folder")
    folder.mkdir(parents=True, exist_ok=True)
    target = folder / f"{split}{PLAN}"
    advice = "export under another split name, or to another folder"
    own = re.compile(rf"{re.escape(split)}-[0-9]+\.tar(\.gz)?")
    taken = split in splits_of(_read(folder / INFO)) or any(
        own.fullmatch(entry.name) for entry in folder.iterdir()
    )
    if taken and not target.exists():
        raise JobConflictError(f"{folder} already has shards called {split!r}; {advice}")
    plan = {
        "source": shards.dataset._source.fingerprint,
        "num_traces_per_file": shards.length,
        "compress": shards.compress,
    }
    atomic.publish(target, checksummed_json.seal(plan))
    held = checksummed_json.unseal(target.read_bytes(), str(target))
    if differences := [
        f"{name} is {held.get(name)!r} there and {value!r} here"
        for name, value in plan.items()
        if held.get(name) != value
    ]:
        raise JobConflictError(
            f"{folder} holds another export of {split!r}: {'; '.join(differences)}. "
            f"Repeat that export's options, or {advice}"
        )


def _write_info_files(shards: _Shards, members: list[str]) -> None:
    """Writes the metadata, `wdinfo.json` and `_info.json`, which mark the export as finished."""
    folder, split, dataset = shards.folder, shards.split, shards.dataset
    names = [shards.path(number).name for number in range(len(shards))]
    atomic.publish(folder / METADATA, _text(dataset.metadata))
    # The folder has one such file, so a split that differs from it carries its own.
    shared = checksummed_json.canonical(_read(folder / METADATA)) == checksummed_json.canonical(
        dataset.metadata
    )
    metadata = {} if shared else {"metadata": dataset.metadata}
    wdinfo = {
        "root": ".",
        "data_list": names,
        "data_keys": members,
        "chunk_size": shards.length,
        "total_key_count": len(dataset),
        "split": split,
        **metadata,
    }
    atomic.publish(folder / WDINFO, _text(wdinfo))
    if _read(folder / WDINFO).get("split") != split:
        atomic.publish(folder / f"{split}.{WDINFO}", _text(wdinfo))
    entry = {
        "name": split,
        "num_samples": len(dataset),
        "filenames": names,
        "shard_lengths": [len(shards.indices(number)) for number in range(len(shards))],
        **metadata,
    }
    info = _read(folder / INFO)
    info["splits"] = {**splits_of(info), split: entry}
    atomic.publish(folder / INFO, _text(info), replace=True)


def _read(path: Path) -> dict[str, Any]:
    return read_object(Input(str(path))) if path.exists() else {}


def _text(fields: dict[str, Any]) -> bytes:
    return json.dumps(fields, indent=2).encode() + b"\n"
