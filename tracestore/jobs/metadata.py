"""Checks the metadata that a job is given."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Mapping
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

from tracestore.errors import UnstorableError
from tracestore.storage.checksummed_json import canonical
from tracestore.trace import limits

#: Every shelf of a job holds its metadata, and every reader parses that of all jobs.
MOST_BYTES, MOST_VALUES = 64 << 20, 1 << 22


def as_json(metadata: Mapping[str, Any] | None) -> dict[str, Any]:
    """Returns metadata as it will be read back from JSON. Raises if it isn't JSON, or is too
    large."""
    if metadata is None:
        return {}
    if not isinstance(metadata, Mapping):
        raise TypeError(f"metadata must be a dict, not a {type(metadata).__name__}")
    _refuse_huge(metadata := dict(metadata))
    try:
        text = json.dumps(metadata, separators=(",", ":"), default=_json_default)
        _require_within("bytes", len(text), MOST_BYTES)
        return json.loads(text)
    except (TypeError, ValueError, RecursionError) as error:
        raise TypeError(f"metadata must be JSON: {error}") from None


def require_room(manifest: str, metadata: dict[str, Any]) -> None:
    """Raises if a dataset's manifest, which has the metadata of all its jobs, can't take more."""
    with suppress(FileNotFoundError):
        size = os.path.getsize(manifest) + len(canonical(metadata))
        limits.check(f"the size of {manifest} with this job's metadata", size, limits.RECORD_BYTES)


def _refuse_huge(metadata: dict[str, Any]) -> None:
    """Measures metadata level by level, and stops at a limit before anything large is copied."""
    level, values, characters = list[Any]([metadata]), 0, 0
    for _ in range(limits.NESTING + 1):
        others = [each for each in level if not isinstance(each, int | float)]
        holders = [each for each in others if isinstance(each, list | tuple | dict)]
        shapes = (getattr(each, "shape", ()) for each in others if hasattr(each, "tolist"))
        values += sum(map(len, holders)) + sum(math.prod(shape) for shape in shapes if shape)
        characters += sum(len(each) for each in others if isinstance(each, str))
        _require_within("values", values, MOST_VALUES)
        _require_within("bytes", characters, MOST_BYTES)
        dicts = (each.values() for each in holders if isinstance(each, dict))
        if not (level := list(chain(*holders, *dicts))):
            return


def _require_within(unit: str, found: int, limit: int) -> None:
    if found > limit:
        raise UnstorableError(
            f"the metadata has {found:,} {unit} or more, past the limit of {limit:,}; keep large "
            "data in a file of its own, which may lie in the dataset's folder"
        )


def _json_default(value: Any) -> Any:
    if hasattr(value, "tolist"):  # Settings are often numpy or torch numbers.
        return value.tolist()
    if isinstance(value, Path):
        return str(value)
    raise TypeError(f"a {type(value).__name__} isn't a JSON value")
