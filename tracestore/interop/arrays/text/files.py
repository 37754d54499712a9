"""The lines of a text table, compressed or not, and the options for reading them."""

from __future__ import annotations

import codecs
import io
import re
from collections.abc import Generator
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import zstandard

from tracestore.arguments import whole_number

#: fsspec's name for the compression that each suffix stands for.
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd"}
MOST_CHARACTERS = 16_000_000
_UNDECODED = re.compile("[\udc80-\udcff]")

#: The number of a line, counted from 1, and its text.
Line = tuple[int, str]


@dataclass(frozen=True)
class TextOptions:
    """See `tracestore.import_dataset`."""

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


class TextFile(NamedTuple):
    """A local file of text.

    Attributes:
        name: The file's own name in lower case. The path may be that of a temporary copy.
    """

    path: Path
    name: str
    options: TextOptions

    def lines(self, after: int) -> Generator[Line, None, None]:
        """Yields the lines that follow the first `after`, each with its line end."""
        from fsspec.compression import compr  # fsspec is slow to import.

        encoding = self.options.encoding or "utf-8"
        with (
            self.path.open("rb") as file,
            compr[COMPRESSIONS.get(Path(self.name).suffix)](file, mode="r") as stream,
            io.TextIOWrapper(stream, encoding, "surrogateescape", newline="") as decoded,
        ):
            for number, line in enumerate(iter(partial(decoded.readline, MOST_CHARACTERS), ""), 1):
                if len(line) == MOST_CHARACTERS:
                    raise too_long(number)
                if number <= after:
                    continue
                # UTF-8 would accept the zeros of UTF-16.
                if "\0" in line[:2] or (not line.isascii() and _UNDECODED.search(line)):
                    raise _undecodable(number, line, encoding)
                yield number, line.removeprefix("\N{BYTE ORDER MARK}")

    def require_whole(self) -> None:
        """Raises if a .zst file is cut, which zstandard's reader takes for the end of its data."""
        if not self.name.endswith(".zst"):
            return
        frame, decompressor = None, zstandard.ZstdDecompressor()
        with self.path.open("rb") as file:
            for data in iter(partial(file.read, 2048), b""):  # Too little to expand to much.
                while data:
                    frame = frame or decompressor.decompressobj()
                    frame.decompress(data)
                    frame, data = (None, frame.unused_data) if frame.eof else (frame, b"")
        if frame is not None:
            raise ValueError("it is truncated")


def _undecodable(number: int, line: str, encoding: str) -> ValueError:
    example = "utf-16" if "\0" in line else "cp1252"
    return ValueError(
        f"line {number} ({line.strip()[:40]!r}) isn't {encoding.upper()} text; save the file "
        f"as UTF-8, or name its encoding, as in --encoding {example}"
    )


def too_long(line: int) -> ValueError:
    return ValueError(
        f"line {line} has over {MOST_CHARACTERS:,} characters, too many for a row of a text table; "
        "save such wide data as .npy or HDF5"
    )
