"""Decodes text and JSON, with error messages that give the line of the mistake."""

from __future__ import annotations

import json
import re
from typing import Any

from tracestore.trace import limits

#: Parsed JSON takes many times the memory of its text.
JSON_BYTES = 64 << 20

# An unclosed string or comment matches too, so that no text is scanned twice.
_STRING = r'("[^"\\]*(?:\\.[^"\\]*)*"?)'
_COMMENT = re.compile(_STRING + r"|//[^\r\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_TRAILING_COMMA = re.compile(_STRING + r"|,(?=\s*[]}])", re.DOTALL)


def decode_text(data: bytes) -> str:
    """Decodes UTF-8, with or without a byte-order mark."""
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise _undecodable(error) from None


def decode_json(data: bytes, *, edited: bool = False) -> Any:
    """Parses JSON text. With `edited`, it allows comments and trailing commas."""
    limits.check("the size of JSON text in bytes", len(data), JSON_BYTES)
    try:
        return _parse(data, edited)
    except UnicodeDecodeError as error:
        raise _undecodable(error) from None
    except json.JSONDecodeError as error:
        if not error.doc.strip():
            raise ValueError("it is empty, where JSON was expected") from None
        found = error.doc[error.pos :][:20].partition("\n")[0]
        raise ValueError(
            f"it isn't JSON at line {error.lineno}, column {error.colno} ({found!r}): {error.msg}"
        ) from None
    except RecursionError:
        raise ValueError("its JSON is nested too deeply") from None


def _parse(data: bytes, edited: bool) -> Any:
    try:
        return json.loads(data, object_pairs_hook=_object)
    except json.JSONDecodeError as error:
        if not edited:
            raise
        text = error.doc
    for pattern in (_COMMENT, _TRAILING_COMMA):
        # Blanks keep the lines and columns of errors right.
        text = pattern.sub(lambda match: match[1] or re.sub(".", " ", match[0]), text)
    return json.loads(text, object_pairs_hook=_object)


def _undecodable(error: UnicodeDecodeError) -> ValueError:
    line = error.object.count(b"\n", 0, error.start) + 1
    return ValueError(f"line {line} isn't {error.encoding.upper()} text; save it as UTF-8")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Builds a JSON object, and raises if it gives one key two different values."""
    fields = dict(pairs)
    if len(fields) < len(pairs):
        for name, value in pairs:
            if fields[name] is not value and fields[name] != value:
                raise ValueError(f"it gives {name!r} two different values")
    return fields
