"""Finds a source's shards and their numbers of samples, from its folder or an info file."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from tracestore.damage import reporting_damage
from tracestore.errors import CorruptDatasetError, DatasetNotFoundError, IncompleteDatasetError
from tracestore.interop.inputs import Input, read_up_to
from tracestore.interop.webdataset import tar
from tracestore.interop.webdataset.text import JSON_BYTES, decode_json
from tracestore.jobs.importing import Total
from tracestore.messages import quoted
from tracestore.storage.fs.folder import is_url
from tracestore.storage.fs.urls import redact

INFO, WDINFO, METADATA = "_info.json", "wdinfo.json", "dataset_info.json"
#: An export writes SPLIT + PLAN first, and enters the split in INFO last.
PLAN = ".export.json"


@dataclass(frozen=True)
class Shard:
    """Describes one shard.

    Attributes:
        archives: Its tar file under the key "", or one for each data key, all with the same
            samples.
        length: The number of samples that an info file states, if any.
    """

    archives: dict[str, Input]
    length: int | None = None


@dataclass(frozen=True)
class Listing:
    """Holds a source's shards, with the info file, total and metadata that came with them."""

    shards: list[Shard]
    info: Input | None = None
    total: Total | None = None
    metadata: dict[str, Any] = field(default_factory=dict)


def of_files(files: Sequence[Input]) -> Listing:
    """Returns the listing of shards that the user named."""
    return Listing([Shard({"": file}) for file in files], metadata=_metadata(files[0].parent))


def of_folder(folder: Input, split: str | None) -> Listing | None:
    """Returns the listing of a folder, using its info file if any, or None if it has no shards."""
    files = folder.files()
    for plan in (file for file in files if file.name.endswith(PLAN)):
        name, info = plan.name.removesuffix(PLAN), folder / INFO
        if split in (None, name) and not (info.is_file() and name in splits_of(read_object(info))):
            raise IncompleteDatasetError(
                f"the export of {name!r} in {folder} is unfinished; run it again to finish it"
            )
    names = [INFO, "info.json", WDINFO]
    if split is not None:
        names.append(f"{split}/{WDINFO}")
    for name in names:
        # An info.json may have nothing to do with shards.
        if (info := folder / name).is_file() and (name != "info.json" or _has_splits(info)):
            return of_info(info, split)
    shards = [file for file in files if file.name.lower().endswith(tar.SUFFIXES)]
    return of_files(shards) if shards else None


def of_info(info: Input, split: str | None) -> Listing:
    """Returns the listing in an `_info.json` or a `wdinfo.json`."""
    fields = read_object(info)
    if "splits" in fields:
        listing = _of_splits(info, splits_of(fields), split)
    elif "data_list" in fields:
        listing = _of_data_list(info, fields, split)
    else:
        raise CorruptDatasetError(
            f"{info} needs 'splits' or 'data_list' to say where the shards are, "
            f"but has {quoted(fields)}"
        )
    if not listing.shards:
        raise CorruptDatasetError(f"{info} lists no shards")
    return listing


def read_object(file: Input) -> dict[str, Any]:
    """Reads a JSON file that must hold an object. It may have comments and trailing commas."""
    with file.open() as stream, reporting_damage(file):
        fields = decode_json(read_up_to(stream, JSON_BYTES + 1), edited=True)
        if not isinstance(fields, dict):
            raise ValueError(f"expected a JSON object, not {fields!r:.40}")
        return fields


def splits_of(fields: dict[str, Any]) -> dict[str, Any]:
    """Returns the entries of an `_info.json` by the name of their split."""
    return fields["splits"] if isinstance(fields.get("splits"), dict) else {}


def shards_of_all_splits(info: Input) -> list[Input]:
    """Returns the shards that an info file lists under any split, as far as they can be found."""
    shards = []
    for entry in splits_of(read_object(info)).values():
        if not isinstance(entry, dict):
            continue
        with suppress(ValueError, DatasetNotFoundError):
            for name in _texts(entry, "filenames"):
                shards += _resolve(info, name).expand()
    return shards


def _has_splits(info: Input) -> bool:
    try:
        return bool(splits_of(read_object(info)))
    except CorruptDatasetError:
        return True  # It may be a damaged info file, and reading it will say what is wrong.


def _of_splits(info: Input, splits: dict[str, Any], split: str | None) -> Listing:
    """Returns the listing of one split of an `_info.json`."""
    if not splits:
        raise CorruptDatasetError(
            f"{info}: 'splits' must be an object with an entry for each split"
        )
    if split is None and len(splits) > 1:
        raise ValueError(f"{info} has the splits {quoted(splits)}; choose one with split (--split)")
    if split is not None and split not in splits:
        raise ValueError(f"{info} has no split {split!r}, only {quoted(splits)}")
    split = next(iter(splits)) if split is None else split
    with reporting_damage(f"{info}, split {split!r}"):
        if not isinstance(entry := splits[split], dict):
            raise ValueError(f"expected an object, not {entry!r:.40}")
        files = [f for name in _texts(entry, "filenames") for f in _resolve(info, name).expand()]
        total = _total(info, entry, "num_samples")
        lengths: list[Any] = [None] * len(files)
        if (given := _field(entry, "shard_lengths")) not in (None, []):
            lengths = [_count("shard_lengths", n) for n in _as_list(given)]
            if len(lengths) != len(files):
                raise ValueError(f"it has {len(files)} filenames and {len(lengths)} shard_lengths")
            if total is not None and total.traces != sum(lengths):
                raise ValueError(
                    f"num_samples is {total.traces:,}, but shard_lengths add up to {sum(lengths):,}"
                )
    shards = [Shard({"": file}, length) for file, length in zip(files, lengths)]
    metadata = entry.get("metadata")
    if not isinstance(metadata, dict):
        metadata = _metadata(info.parent, *(file.parent for file in files[:1]))
    return Listing(shards, info, total, metadata)


def _of_data_list(info: Input, fields: dict[str, Any], split: str | None) -> Listing:
    """Returns the listing in a `wdinfo.json`."""
    with reporting_damage(info):
        names = _texts(fields, "data_list")
        keys = _texts(fields, "data_keys") if _field(fields, "data_keys") else []
        [root, *_] = _texts(fields, "root") if _field(fields, "root") else ["."]
        total = _total(info, fields, "total_key_count")
        # A dataset that was copied still names its old root, so the file's own folder is tried too.
        roots = list(dict.fromkeys([*_roots(info, root), info.parent]))
        shards = _find_shards(info, roots, names, keys) if names else []
    own = fields.get("split")
    if split not in (None, *([own] if own else [info.parent.name, roots[0].name])):
        has = f"only the split {own!r}" if own else "no splits"
        raise ValueError(f"{info} has {has}, so split {split!r} can't be chosen")
    metadata = fields.get("metadata")
    if not isinstance(metadata, dict):
        metadata = _metadata(info.parent, *roots[:1])
    return Listing(shards, info, total, metadata)


def _roots(info: Input, root: str) -> list[Input]:
    try:
        return [_resolve(info, root)]
    except ValueError:  # The root is on another host.
        return []


def _find_shards(info: Input, roots: list[Input], names: list[str], keys: list[str]) -> list[Shard]:
    """Finds the named shards in the first root that has them, directly or in each key's folder."""
    for root in roots:
        for folders in filter(None, [[""], keys]):
            places = {key: root / key for key in folders}
            if _resolve(info, names[0], places[folders[0]]).expand()[0].is_file():
                columns = [
                    [file for name in names for file in _resolve(info, name, place).expand()]
                    for place in places.values()
                ]
                return [Shard(dict(zip(places, row))) for row in zip(*columns, strict=True)]
    tried = " or ".join(map(str, roots))
    raise DatasetNotFoundError(f"{info} lists {names[0]!r}, which isn't in {tried}")


def _resolve(info: Input, name: str, folder: Input | None = None) -> Input:
    """Returns the file that an info file names, relative to `folder` or else to its own folder."""
    absolute = is_url(name) or name.startswith(("/", "~/", "file://", "pipe:"))
    if info.is_remote:
        # A remote info file must not make us read local files, or send credentials to another host.
        # "::" chains fsspec URLs, and braces could expand to it.
        home = "/".join(str(info).split("/")[:3]) + "/"
        if (absolute and not name.startswith(home)) or re.search(r":[:{,}]", name):
            raise ValueError(f"it points to {redact(name)}, outside its own host or bucket")
    if absolute:
        return Input(name, info.storage_options)
    return (folder or info.parent) / name.replace("\\", "/")


def _metadata(*folders: Input) -> dict[str, Any]:
    """Returns the contents of the first `dataset_info.json` in these folders, or an empty dict."""
    files = (folder / METADATA for folder in dict.fromkeys(folders))
    return next((read_object(file) for file in files if file.is_file()), {})


def _field(fields: dict[str, Any], name: str) -> Any:
    """Returns a field under any spelling, such as numSamples, so that no count goes unchecked."""
    if name in fields:
        return fields[name]
    for key in fields:
        if re.sub(r"[\W_]", "", key.lower()) == name.replace("_", ""):
            return fields[key]
    return None


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _texts(fields: dict[str, Any], name: str) -> list[str]:
    if (given := _field(fields, name)) is None:
        raise ValueError(f"{name!r} is missing")
    for text in (texts := _as_list(given)):
        if not isinstance(text, str) or "\0" in text:
            raise ValueError(f"{name!r} must hold names, not {text!r:.40}")
    return [text.strip() for text in texts]


def _total(info: Input, fields: dict[str, Any], name: str) -> Total | None:
    given = _field(fields, name)
    return None if given in (None, "") else Total(_count(name, given), str(info))


def _count(name: str, value: Any) -> int:
    # ".000" is refused, because some countries write thousands that way.
    whole = isinstance(value, str) and re.fullmatch(r"\s*\+?([0-9]{1,18})(\.00?)?\s*", value)
    if whole:
        return int(whole[1])
    if type(value) in (int, float) and 0 <= value < 2**63 and value == int(value):
        return int(value)
    raise ValueError(f"{name!r} must hold whole numbers in plain digits, not {value!r:.40}")
