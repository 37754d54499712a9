"""Recognizes what kind of source an import was given, and runs the importer for it."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tracestore.errors import DatasetNotFoundError, JobConflictError
from tracestore.interop import folders
from tracestore.interop.arrays import formats
from tracestore.interop.arrays.formats import Format
from tracestore.interop.arrays.importer import ArrayImporter
from tracestore.interop.inputs import Input
from tracestore.interop.options import ImportOptions
from tracestore.interop.pyprob.importer import PREFIX, PyprobImporter, recognizes
from tracestore.interop.webdataset import listing as shards
from tracestore.interop.webdataset import tar
from tracestore.interop.webdataset.importer import WebDatasetImporter
from tracestore.interop.webdataset.listing import Listing
from tracestore.jobs import lifecycle
from tracestore.jobs.executors.engine import Engine
from tracestore.jobs.importing import run_import
from tracestore.messages import quoted
from tracestore.storage.fs.folder import Location, local_path
from tracestore.storage.manifest import records
from tracestore.storage.manifest.records import Job
from tracestore.storage.manifest.snapshot import published_part
from tracestore.storage.manifest.updating import rescan
from tracestore.trace.site import CONTROLLED, OBSERVED, parse_site

_SOURCES = (
    "import takes .npy, .npz, .h5, .hdf5, .zarr, .pt and .parquet files, text tables (.csv, .tsv, "
    ".txt, .dat; also with .gz, .bz2, .xz or .zst), WebDataset shards (.tar, .tar.gz, .tgz), "
    "their _info.json or wdinfo.json, or a pyprob dataset"
)
_Files = list[tuple[Input, Format]]


def convert(
    source: Location | Sequence[Location],
    destination: Location,
    *,
    engine: Engine,
    storage_options: Mapping[str, Any] | None = None,
    **given: Any,
) -> None:
    """Imports a source into a dataset. `tracestore.import_dataset` describes the arguments."""
    options, path = ImportOptions(**given), local_path(destination)
    inputs = _inputs(source, path, dict(storage_options or {}))
    if _is_pyprob(inputs):
        _import_pyprob(Path(inputs[0].location), path, options, engine)
    elif isinstance(found := _recognize(inputs, options.split), Listing):
        _import_shards(found, path, options, engine)
    else:
        _import_arrays(found, path, options, engine)


def _import_pyprob(folder: Path, path: Path, options: ImportOptions, engine: Engine) -> None:
    options.allow_only("a pyprob dataset", "drop_tags", "unnamed_weights")
    importer = PyprobImporter(folder, options.drop_tags, options.unnamed_weights)
    importer.check_destination(path)
    run_import(importer, path, engine)


def _import_shards(listing: Listing, path: Path, options: ImportOptions, engine: Engine) -> None:
    if listing.info is None:
        options.allow_only("shards without an info file", *options.fields.to_json())
    options.allow_only("WebDataset shards", "split", *options.fields.to_json())
    integers = _integer_latents_in(path) if options.fields.latents else ()
    run_import(WebDatasetImporter(listing, options.fields, integers), path, engine, listing.total)


def _import_arrays(files: _Files, path: Path, options: ImportOptions, engine: Engine) -> None:
    allowed = [*options.fields.to_json(), *options.for_arrays()]
    if any(format is formats.TABLE for _, format in files):
        allowed += options.text.to_json()
    options.allow_only(f"{files[0][1].suffixes[0]} files", *allowed)
    jobs = rescan(path).jobs if path.is_dir() else []
    importer = ArrayImporter(files, options, _metadata_of(jobs), _earlier_sources(jobs))
    _require_still_text(path, importer.text_columns)
    run_import(importer, path, engine)


def _require_still_text(path: Path, columns: set[str]) -> None:
    """Raises if a column of text was stored as numbers by an earlier import into `path`.

    An empty column is imported as NaN. If it later gains text, its old rows would look new, and
    would be imported twice.
    """
    if not columns or not path.is_dir():
        return
    found = lifecycle.prepare(path)
    for job in (job for job in found.finished if job.plan.kind == "import"):
        for site in map(parse_site, published_part(found, job)[1]):
            if site.name in columns and site.kind == OBSERVED:
                raise JobConflictError(
                    f"the column {site.name!r} holds text, but {path} has it as numbers or NaN; "
                    f"import all the files into a new folder, with --tag {site.name!r}"
                )


def _metadata_of(jobs: list[Job]) -> dict[str, Any]:
    """Returns the merged metadata of the finished jobs."""
    finished = (job for job in jobs if job.shelves is not None)
    return {key: value for job in finished for key, value in job.plan.metadata.items()}


def _earlier_sources(jobs: list[Job]) -> set[str]:
    """Returns the digests of the array sources that an earlier release began to import.

    The plans of such imports list no files.
    """
    imports = (job.plan.options for job in jobs if job.plan.kind == "import")
    arrays = (each for each in imports if each.get("format") not in ("pyprob", "webdataset"))
    return {str(each.get("source")) for each in arrays if "files" not in each}


def _integer_latents_in(path: Path) -> set[str]:
    """Returns the latents that earlier imports of shards, finished or not, stored as int64."""
    if not path.is_dir():
        return set()
    found = lifecycle.prepare(path)
    jobs = (job for job in found.jobs if job.plan.options.get("format") == "webdataset")
    sites = [parse_site(text) for job in jobs for text in published_part(found, job)[1]]
    latents = [site for site in sites if site.kind == CONTROLLED]
    others = {site.address for site in latents if site.value[1:2] != ("int64",)}
    return {site.address for site in latents} - others


def _inputs(
    source: Location | Sequence[Location], destination: Path, storage_options: dict[str, Any]
) -> list[Input]:
    """Expands the source's patterns. Raises if a local file is missing or is the destination."""
    patterns = [source] if isinstance(source, str | os.PathLike) else list(source)
    if not patterns:
        raise ValueError("no source was given")
    inputs = [
        file for each in patterns for file in Input(os.fspath(each), storage_options).expand()
    ]
    for file in inputs:
        if not file.is_remote and not os.path.exists(file.location):
            raise DatasetNotFoundError(f"{file} doesn't exist")
        if not file.is_remote and Path(file.location).resolve() == destination.resolve():
            raise ValueError(f"the destination {destination} is the source; name another folder")
    return inputs


def _is_pyprob(inputs: list[Input]) -> bool:
    """Returns whether the source is a pyprob folder, which must be the only source."""
    first = inputs[0]
    if first.is_remote or _kind(first):
        return False
    if first.name.startswith(PREFIX) and first.is_file():
        raise ValueError(f"{first} is a file of a pyprob dataset; name its folder")
    if not recognizes(Path(first.location)):
        return False
    if len(inputs) > 1:
        raise ValueError(f"{first} is a pyprob dataset; import those one by one, and they append")
    return True


def _kind(file: Input) -> str | None:
    """Returns "arrays", "shard" or "info" by a file's name, or None for anything else."""
    if formats.format_of(file):
        return "arrays"
    if file.is_remote or not os.path.isdir(file.location):
        for kind, suffixes in (("shard", tar.SUFFIXES), ("info", ".json")):
            if file.name.lower().endswith(suffixes):
                return kind
    return None


def _with_formats(files: list[Input]) -> _Files:
    return [(file, format) for file in files if (format := formats.format_of(file))]


def _arrays_in(folder: Input, files: list[Input]) -> _Files:
    """Returns the array files to import from a folder, which are all of one format.

    It prefers .npz files, and takes text files last, since those are often notes.
    """
    every = _with_formats(files)
    kinds = {format for _, format in every}
    kinds = kinds & {formats.NPZ} or kinds - {formats.TABLE} or kinds
    if len(kinds) > 1:
        suffixes = " and ".join(sorted(format.suffixes[0] for format in kinds))
        raise ValueError(f"{folder} holds {suffixes} files; name those to import")
    chosen = [(file, format) for file, format in every if format in kinds]
    if chosen:
        folders.require_all_taken(folder, [file for file, _ in chosen])
    return chosen


def _recognize(inputs: list[Input], split: str | None) -> Listing | _Files:
    """Returns the listing of a source's shards, or else its array files with their formats."""
    kinds = {_kind(file): file for file in inputs}
    if kinds.keys() == {"shard"}:
        return shards.of_files(inputs)
    if kinds.keys() == {"arrays"}:
        return _with_formats(inputs)
    if len(inputs) > 1:
        odd = kinds.get(None) or kinds.get("info") or kinds["arrays"]
        raise ValueError(f"several sources must be all shards or all arrays, but one is {odd}")
    [source] = inputs
    if "info" in kinds:
        return shards.of_info(source, split)
    if not source.is_remote and source.is_file():
        raise DatasetNotFoundError(f"{source} has no suffix that tells its format; {_SOURCES}")
    listing, files = shards.of_folder(source, split), source.files()
    if listing is not None:
        if listing.info is None and formats.NPZ in map(formats.format_of, files):
            raise ValueError(f"{source} holds shards and .npz files; choose some, as with '*.tar'")
        taken = [file for shard in listing.shards for file in shard.archives.values()]
        if listing.info is None:
            folders.require_all_taken(source, taken)
        else:
            folders.require_all_listed(source, listing.info, taken)
        return listing
    if arrays := _arrays_in(source, files) or _with_formats(folders.partitions_below(source)):
        return arrays
    if any(records.parse_name(file.name) for file in files):
        raise ValueError(f"{source} is a tracestore dataset already; `tracestore sort` copies one")
    if patterns := folders.patterns_below(source):
        raise DatasetNotFoundError(
            f"{source} holds data only in folders; name the files, as in "
            + " ".join(map(repr, patterns))
        )
    raise DatasetNotFoundError(f"{source} holds {quoted([f.name for f in files])}; {_SOURCES}")
