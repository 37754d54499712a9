"""JSON with a format version and a checksum: shelf headers, job records and the manifest."""

from __future__ import annotations

import json
from typing import Any

import xxhash

from tracestore.errors import CorruptDatasetError, FormatVersionError

FORMAT_VERSION = 1


def canonical(value: Any) -> bytes:
    return json.dumps(value, sort_keys=True, separators=(",", ":")).encode()


def digest(value: Any) -> str:
    """16 hex digits that stand for a JSON value."""
    return xxhash.xxh3_64_hexdigest(canonical(value))


def seal(body: Any) -> bytes:
    # The checksum covers the value and not its spelling, so a checkout's line endings don't matter.
    envelope = {"format": FORMAT_VERSION, "checksum": digest(body), "body": body}
    return json.dumps(envelope, separators=(",", ":")).encode() + b"\n"


def unseal(data: bytes, location: str) -> Any:
    try:
        envelope = json.loads(data)
        match envelope:
            case {"format": int(version)} if version > FORMAT_VERSION:
                raise FormatVersionError.found(location, f"format version {version}")
            case {"format": 1, "checksum": checksum, "body": body} if checksum == digest(body):
                return body
    except (ValueError, RecursionError):
        raise CorruptDatasetError(f"{location} isn't valid JSON") from None
    raise CorruptDatasetError(f"{location} fails its checksum")
