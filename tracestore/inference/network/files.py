"""Reads and writes saved networks and checkpoints. They hold only tensors and plain data, so
loading them runs no code."""

from __future__ import annotations

import io
import os
from pathlib import Path
from typing import Any

import torch
import xxhash

import tracestore as ts
from tracestore.storage.fs import atomic

_NEWEST_VERSION = 2


def write(path: str | os.PathLike[str], kind: str, version: int, content: dict[str, Any]) -> None:
    """Writes a file with a checksum. A kill at any moment leaves the old file or the new one."""
    inner, outer = io.BytesIO(), io.BytesIO()
    torch.save(content, inner)
    # torch.load doesn't check its archive's checksums, so the content is wrapped with our own.
    data = torch.frombuffer(bytearray(inner.getbuffer()), dtype=torch.uint8)
    checksum = xxhash.xxh3_64_hexdigest(inner.getbuffer())
    torch.save({"tracestore": kind, "version": version, "checksum": checksum, "data": data}, outer)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    atomic.publish(Path(path), outer.getvalue(), replace=True)


def read(path: str | os.PathLike[str], kind: str) -> tuple[int, dict[str, Any]]:
    """Returns a file's format version and its content."""
    stream = io.BytesIO(Path(path).read_bytes())
    try:
        outer = torch.load(stream, weights_only=True)
    except Exception as error:  # Foreign bytes make the unpickler raise nearly anything.
        raise ts.CorruptDatasetError(f"{path} is damaged, or isn't a saved {kind}") from error
    match outer:
        case {"tracestore": str(found)} if found != kind:
            raise ValueError(f"{path} is a saved {found}, not a {kind}")
        case {"tracestore": str(), "version": int(version)} if version > _NEWEST_VERSION:
            raise ts.FormatVersionError.found(path, f"version {version} of the {kind} format")
        case {"version": int(version), "checksum": checksum, "data": torch.Tensor() as data}:
            if xxhash.xxh3_64_hexdigest(content := data.numpy().tobytes()) == checksum:
                inner = io.BytesIO(content)
                return version, torch.load(inner, map_location="cpu", weights_only=True)
    raise ts.CorruptDatasetError(f"{path} is damaged, or isn't a saved {kind}")
