"""Reads the lines of a text table, compressed or not, and defines the options for it."""

from __future__ import annotations

import bz2
import codecs
import gzip
import io
import lzma
import re
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, nullcontext
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from tracestore.arguments import whole_number

#: The function that decompresses each suffix. pyarrow notices a truncated .zst file, which
#: zstandard doesn't.
COMPRESSIONS: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": partial(pa.input_stream, compression="zstd"),
}
MOST_CHARACTERS = 16_000_000
_CHUNK_CHARACTERS = 1 << 18
_UNDECODED = re.compile("[\udc80-\udcff]")

#: A line's number, counted from 1, and its text.
Line = tuple[int, str]


@dataclass(frozen=True)
class TextOptions:
    """Holds the options for text tables, which `tracestore.import_dataset` describes."""

    separator: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    skip_rows: int = 0
    header: bool = True

    def __post_init__(self) -> None:
        whole_number("skip_rows", self.skip_rows, minimum=0)
        if self.separator is not None and (len(self.separator) != 1 or self.separator in '"\r\n'):
            raise ValueError(f"separator must be one character, not {self.separator!r}")
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"decimal must be '.' or ',', not {self.decimal!r}")
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise ValueError(f"encoding must be one like cp1252, not {self.encoding!r}") from None

    def to_json(self) -> dict[str, Any]:
        """Returns the options that were given, which decide the ids of the traces.

        A decimal point and UTF-16 are left out. They can only turn a refusal into an import, and
        an import that was begun without them has to continue with them.
        """
        given, defaults = asdict(self), asdict(TextOptions())
        if self.decimal == ".":
            del given["decimal"]
        if self.encoding and codecs.lookup(self.encoding).name == "utf-16":
            del given["encoding"]
        return {name: value for name, value in given.items() if value != defaults[name]}


class Chunk(NamedTuple):
    """Holds some whole lines, with the number of the first and their count."""

    first: int
    length: int
    text: str

    @classmethod
    def of(cls, first: int, text: str) -> Chunk:
        ends = text.count("\n")
        if "\r" in text:
            ends += text.count("\r") - text.count("\r\n")
        return cls(first, ends + (text[-1:] not in ("\r", "\n")), text)

    def lines(self) -> Iterator[Line]:
        for number, line in enumerate(io.StringIO(self.text, newline=""), self.first):
            yield number, line.removeprefix("\N{BYTE ORDER MARK}")


class TextFile(NamedTuple):
    """Reads a local text file with the user's options.

    Attributes:
        name: The file's own name in lower case. The path may be that of a temporary copy.
    """

    path: Path
    name: str
    options: TextOptions

    def lines(self, after: int) -> Generator[Line, None, None]:
        """Yields the lines that follow the first `after`, each with its line end."""
        with closing(self.chunks(after)) as chunks:
            for chunk in chunks:
                yield from chunk.lines()

    def chunks(self, after: int) -> Generator[Chunk, None, None]:
        """Yields the lines that follow the first `after`, many at a time."""
        decompress = COMPRESSIONS.get(Path(self.name).suffix, nullcontext)
        encoding, number = self.options.encoding or "utf-8", 1
        with (
            self.path.open("rb") as file,
            decompress(file) as stream,
            io.TextIOWrapper(stream, encoding, "surrogateescape", newline="") as decoded,
        ):
            while text := decoded.read(_CHUNK_CHARACTERS):
                rest = decoded.readline(MOST_CHARACTERS)
                chunk = Chunk.of(number, text + rest)
                number += chunk.length
                if len(rest) == MOST_CHARACTERS:
                    raise too_long(number - 1)
                if number - 1 <= after:
                    continue
                if chunk.first <= after:
                    kept = (line for n, line in chunk.lines() if n > after)
                    chunk = Chunk.of(after + 1, "".join(kept))
                _require_decoded(chunk, encoding)
                yield chunk


def _require_decoded(chunk: Chunk, encoding: str) -> None:
    # NULs are a sign of UTF-16, which would decode as UTF-8 without an error.
    zeros = chunk.first == 1 and "\0" in chunk.text[:4]
    if zeros or (not chunk.text.isascii() and _UNDECODED.search(chunk.text)):
        number, line = next(each for each in chunk.lines() if zeros or _UNDECODED.search(each[1]))
        raise ValueError(
            f"line {number} ({line.strip()[:40]!r}) isn't {encoding.upper()} text; save the file "
            f"as UTF-8, or name its encoding, as in --encoding {'utf-16' if zeros else 'cp1252'}"
        )


def too_long(line: int) -> ValueError:
    """Returns the error for a line that exceeds `MOST_CHARACTERS`."""
    return ValueError(
        f"line {line} has over {MOST_CHARACTERS:,} characters, the limit for a text table; "
        "save such wide data as .npy or HDF5"
    )
