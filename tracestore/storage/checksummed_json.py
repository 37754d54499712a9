"""JSON with a format version and a checksum: shelf headers, job records and the manifest."""

from __future__ import annotations

import json
from typing import Any

import xxhash

from tracestore.errors import CorruptDatasetError, FormatVersionError
from tracestore.trace import limits

FORMAT_VERSION = 1


class SuspectVersionError(FormatVersionError, CorruptDatasetError):
    """A file claims a later version, but a checksum of this version vouches for it.

    Readers refuse it as they would a later version. To verify and repair it is damage.
    """

    @classmethod
    def of(cls, error: FormatVersionError) -> SuspectVersionError:
        return cls(f"{error}, or run `tracestore repair` if no later release wrote it")


def canonical(value: Any) -> bytes:
    """Returns a value as JSON with sorted keys and no spaces, so that equal values give equal
    bytes."""
    return json.dumps(value, sort_keys=True, separators=(",", ":")).encode()


def digest(value: Any) -> str:
    """Returns a hash of a JSON value, as 16 hexadecimal digits."""
    return xxhash.xxh3_64_hexdigest(canonical(value))


def seal(body: Any) -> bytes:
    """Returns the bytes of a record: the body as JSON, with the format version and a checksum."""
    # The checksum covers the value and not its spelling, so a checkout's line endings don't matter.
    envelope = {"format": FORMAT_VERSION, "checksum": digest(body), "body": body}
    data = json.dumps(envelope, separators=(",", ":")).encode() + b"\n"
    limits.check("the size of a record in bytes", len(data), limits.RECORD_BYTES)
    return data


def unseal(data: bytes, location: str) -> Any:
    """Returns the body of a record that `seal` made, and raises if it is damaged or too new."""
    try:
        envelope = json.loads(data)
        match envelope:
            case {"format": int(version)} if version > FORMAT_VERSION:
                error = FormatVersionError.found(location, f"format version {version}")
                suspect = envelope.get("checksum") == digest(envelope.get("body"))
                raise SuspectVersionError.of(error) if suspect else error
            case {"format": 1, "checksum": checksum, "body": body} if checksum == digest(body):
                return body
    except (ValueError, RecursionError):
        raise CorruptDatasetError(f"{location} isn't valid JSON") from None
    raise CorruptDatasetError(f"{location} fails its checksum")
