"""Text and JSON as editors and other programs save them."""

from __future__ import annotations

import json
import re
from typing import Any

from tracestore.trace import limits

#: Parsed JSON takes many times the memory of its text.
JSON_BYTES = 64 << 20

# Whatever opens also matches, closed or not, so that no text is scanned twice.
_STRING = r'("[^"\\]*(?:\\.[^"\\]*)*"?)'
_COMMENT = re.compile(_STRING + r"|//[^\r\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_TRAILING_COMMA = re.compile(_STRING + r"|,(?=\s*[]}])", re.DOTALL)


def decode_text(data: bytes) -> str:
    """UTF-8, or the UTF-16 or UTF-32 that a byte-order mark or zeros give away."""
    encoding = json.detect_encoding(data)
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} isn't {encoding.upper()} text; save it as UTF-8") from None


def decode_json(data: bytes, *, edited: bool = False) -> Any:
    """With `edited`, the comments and trailing commas of a hand-edited file are passed over."""
    limits.check("the size of JSON text in bytes", len(data), JSON_BYTES)
    text = decode_text(data)
    for pattern in (_COMMENT, _TRAILING_COMMA) if edited else ():
        # Blanks keep the lines and columns of errors right.
        text = pattern.sub(lambda match: match[1] or re.sub(".", " ", match[0]), text)
    if not text.strip():
        raise ValueError("it is empty, where JSON was expected")
    try:
        return json.loads(text, object_pairs_hook=_object)
    except json.JSONDecodeError as error:
        found = error.doc[error.pos :][:20].partition("\n")[0]
        raise ValueError(
            f"it isn't JSON at line {error.lineno}, column {error.colno} ({found!r}): {error.msg}"
        ) from None
    except RecursionError:
        raise ValueError("its JSON is nested too deeply") from None


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    for name, value in pairs if len(fields) < len(pairs) else ():
        if fields[name] is not value and fields[name] != value:
            raise ValueError(f"it gives {name!r} two different values")
    return fields
