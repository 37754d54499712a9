"""Reading tables of text, compressed or not, with Python's csv module."""

from __future__ import annotations

import csv
import io
import itertools
import json
import re
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import zstandard

from tracestore.arguments import whole_number
from tracestore.interop.arrays.contents import TEXT, UNNAMED, Contents, RowLabels, TableIndex
from tracestore.interop.inputs import Input

TABLES = (".csv", ".tsv", ".txt", ".dat")
#: fsspec's name for the compression that each suffix stands for.
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd"}
SUFFIXES = tuple(table + packed for table in TABLES for packed in ("", *COMPRESSIONS))

#: What pandas, R and spreadsheets write in a column of numbers.
_WORDS = {"true": 1.0, "false": 0.0, **dict.fromkeys(("", "na", "n/a", "#n/a", "null"), np.nan)}
_EXACT = 2**53
_STRIDE = 1024
_POINT_ROWS = 1000
_TITLE_LINES = 10  # Further down, a line that doesn't fit is no sign of a title.
_ABOVE = "if there are lines above the table, pass their number, as in --skip-rows {}"
_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2}\.[0-9]{3}")

#: The number of a line, and its cells.
_Record = tuple[int, list[str]]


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
        """The options that were given. A decimal point changes no value, and so isn't one."""
        given, defaults = asdict(self), asdict(TextOptions())
        if self.decimal == ".":
            del given["decimal"]
        return {name: value for name, value in given.items() if value != defaults[name]}


class _Index(NamedTuple):
    """How many rows a table has, and how many lines come before every _STRIDE-th of them.

    Attributes:
        labels, gaps: The `index` and the `gaps` of `Contents`.
        doubts: By column, why its numbers may be misread.
    """

    rows: int
    lines: list[int]
    labels: TableIndex | None
    gaps: tuple[int, ...]
    doubts: dict[int, str]


class _Points:
    """Finds the columns in which a point may mark thousands, as in 12.000.

    That takes a table with no other use of a point, and with semicolons between its cells or with
    bare whole numbers in the same column.

    Attributes:
        left: How many more rows with a point are worth a look.
    """

    def __init__(self, separator: str, decimal: str | None) -> None:
        self._separator = separator
        self.left = 0 if separator == "," or decimal else _POINT_ROWS
        self._found: dict[int, tuple[int, str]] = {}
        self._bare: set[int] = set()

    def add(self, line: int, cells: list[str]) -> None:
        self.left -= 1
        for column, cell in enumerate(map(str.strip, cells)):
            if _THOUSANDS.fullmatch(cell):
                self._found.setdefault(column, (line, cell))
            elif cell.isdigit():
                self._bare.add(column)
            elif "." in cell and _float(cell, False) is not None:
                self.left, self._found = 0, {}
                return

    def doubts(self) -> dict[int, str]:
        return {
            column: f"line {line} has {cell!r}. If the point is the decimal mark, pass "
            "--decimal . to say so; if it marks thousands, remove it"
            for column, (line, cell) in self._found.items()
            if self._separator == ";" or column in self._bare
        }


@contextmanager
def open_table(
    file: Input, options: TextOptions, is_text: Callable[[str], bool], index: _Index | None = None
) -> Iterator[Contents]:
    """Each column is an array of float64, or of text. A table without a header is one array."""
    with (
        file.local_copy() as path,
        closing(_Table(path, file.name.lower(), options, index)) as table,
    ):
        contents, count = Contents(remarks=table.remarks, hints=(table.index,)), table.index.rows
        if not options.header:
            shape = (count, len(table.names)) if len(table.names) > 1 else (count,)
            contents.add(UNNAMED, shape, "float64", table.matrix)
        for column, name in enumerate(table.names):
            if name:
                dtype, read = (TEXT, table.text) if is_text(name) else ("float64", table.numbers)
                contents.add(name, (count,), dtype, partial(read, column))
            if column in table.index.doubts and (not is_text(name) if name else not options.header):
                contents.amend(name, doubt=table.index.doubts[column])
        contents.index, contents.gaps = lambda: table.index.labels, table.index.gaps
        yield contents


class _Table:
    """One pass checks the lines and counts the rows. A second reads them, a piece at a time."""

    def __init__(self, path: Path, name: str, options: TextOptions, index: _Index | None) -> None:
        self._path, self._name, self._options = path, name, options
        self.remarks: list[str] = []
        if index is None and name.endswith(".zst"):
            _require_whole_frames(path)
        first = next((line for _, line in self._lines(options.skip_rows) if line.strip()), "")
        self._separator = options.separator or self._sniff(first)
        self._first, cells = next(self._records(options.skip_rows, []), (0, []))
        if not cells:
            raise ValueError("it is empty")
        while not cells[-1].strip():  # A separator at the end of each line makes no column.
            cells.pop()
        self.names = self._header(cells) if options.header else [""] * len(cells)
        self.index = index or self._count()
        self._reading: Generator[_Record, None, None] | None = None
        self._slice = slice(0)
        self._numbers: tuple[int, ...] = ()  # Of the lines of that slice.
        self._columns: list[tuple[str, ...]] = []

    def close(self) -> None:
        if self._reading:
            self._reading.close()

    def text(self, column: int, rows: slice) -> np.ndarray:
        return np.array([cell.strip() for cell in self._cells(column, rows)], object)

    def numbers(self, column: int, rows: slice) -> np.ndarray:
        cells = self._cells(column, rows)
        if self._options.decimal != "," and "_" not in "".join(cells):  # float() reads 1_2 as 12.
            with suppress(ValueError):
                values = np.fromiter(map(float, cells), np.float64, len(cells))
                if not (np.abs(values) >= _EXACT).any():
                    return values
        return np.array([self._number(n, column, cell) for n, cell in zip(self._numbers, cells)])

    def matrix(self, rows: slice) -> np.ndarray:
        columns = [self.numbers(column, rows) for column in range(len(self.names))]
        return np.stack(columns, axis=1) if len(columns) > 1 else columns[0]

    def _count(self) -> _Index:
        count, lines = 0, [self._first if self._options.header else self._options.skip_rows]
        blank: list[int] = []
        gaps: list[int] = []
        points, labels, held = _Points(self._separator, self._options.decimal), RowLabels(), []
        labelled = self._options.header and not self.names[0]
        for count, (line, cells) in enumerate(self._rows(lines[0], blank), 1):
            if len(blank) > len(gaps):
                gaps += [count - 1] * (len(blank) - len(gaps))
            if points.left and (count <= _TITLE_LINES or "." in "".join(cells)):
                points.add(line, cells)
            if labelled:
                held.append(cells[0])
            if not count % _STRIDE:
                lines.append(line)
                labels.add(np.array(held, object))
                held.clear()
        labels.add(np.array(held, object))
        if blank:
            self.remarks.append(
                f"{len(blank):,} rows of empty cells, from line {blank[0]}, are left out"
            )
        index = labels.summary() if labelled else None
        return _Index(count, lines, index, tuple(gaps), points.doubts())

    def _cells(self, column: int, rows: slice) -> tuple[str, ...]:
        if rows != self._slice:
            self._slice, self._columns = rows, []  # So that only one piece is in memory.
            skipped = 0
            if self._reading is None:
                stride, skipped = divmod(rows.start, _STRIDE)
                self._reading = self._rows(self.index.lines[stride], [])
            piece = itertools.islice(self._reading, skipped, skipped + rows.stop - rows.start)
            self._numbers, cells = zip(*piece)
            self._columns = list(zip(*cells))
        return self._columns[column]

    def _number(self, line: int, column: int, cell: str) -> float:
        text, name = cell.strip(), self.names[column]
        if text.lower() in _WORDS:
            return _WORDS[text.lower()]
        swapped = self._options.decimal == ","
        value = _float(text, swapped)
        if value is None:
            problem = "isn't a number"
        elif abs(value) >= _EXACT and text.lstrip("+-").isdigit() and int(text) != value:
            problem = "has more digits than a float holds"
        else:
            return value
        fixes = ["correct it"]
        if value is None and _float(text, not swapped) is not None:
            mark = "." if swapped else ","
            fixes = [
                f"if {mark!r} is the decimal mark, pass --decimal {mark}",
                "if it marks thousands, remove it",
            ]
        if name:
            fixes.append(
                f"keep the column as text with --tag {name!r}, or leave it out with --select"
            )
        if value is None and line == self._numbers[0] and not self._slice.start:
            fixes.append(_ABOVE.format(line - 1))
        where = f"the column {name!r}" if name else f"column {column + 1}"
        raise ValueError(
            f"line {line} has {cell[:40]!r} in {where}, which {problem}; {'; '.join(fixes)}"
        )

    def _header(self, cells: list[str]) -> list[str]:
        names = [cell.strip() for cell in cells]
        numbered = names == ["", *map(str, range(len(names) - 1))]  # pandas, from an array.
        swapped = self._options.decimal == ","
        words = [name for name in names if name.lower() not in _WORDS]
        if words and not numbered and all(_float(word, swapped) is not None for word in words):
            raise ValueError(
                f"line {self._first} has the numbers {', '.join(names[:3])} where the names of the "
                "columns belong; pass --no-header to read the table as one array, and also "
                f"--skip-rows {self._first} if that line only numbers the columns"
            )
        if not names[0]:
            self.remarks.append("the first column has no name, like an index, and is left out")
        return names

    def _rows(self, after: int, blank: list[int]) -> Generator[_Record, None, None]:
        width, header = len(self.names), self._options.header
        unnamed = [n for n, name in enumerate(self.names) if header and n and not name]
        for number, (line, cells) in enumerate(self._records(after, blank)):
            if len(cells) != width and (len(cells) < width or "".join(cells[width:]).strip()):
                problem = f"{len(cells)} cells ({cells!r:.60}), but line {self._first} has {width}"
            elif stray := [n for n in unnamed if cells[n].strip()]:
                problem = (
                    f"{cells[stray[0]][:40]!r} in column {stray[0] + 1}, "
                    f"which has no name in line {self._first}"
                )
            else:
                yield line, cells
                continue
            fixes = ["correct it"]
            if number < _TITLE_LINES:
                fixes += [_ABOVE.format(line - 1), "if cells are split wrongly, pass --separator"]
            if header and not number and len(cells) == width + 1:
                fixes.append("if R wrote the names of its rows, save it with row.names=FALSE")
            raise ValueError(f"line {line} has {problem}; {'; '.join(fixes)}")

    def _records(self, after: int, blank: list[int]) -> Iterator[_Record]:
        """The later lines that hold anything. numpy marks a header, or a comment, with "#".

        The numbers of the lines whose cells are all empty are added to `blank`.
        """
        options, separator, lines = self._options, self._separator, self._lines(after)
        start, first = next((pair for pair in lines if pair[1].strip()), (0, ""))
        if options.header and after == options.skip_rows:
            first = first.removeprefix("#")
        texts: Iterator[str] = itertools.chain([first], (t for _, t in lines))
        if separator == " ":
            texts = (text.replace("\t", " ").strip() for text in texts)
        reader = csv.reader(texts, delimiter=separator, skipinitialspace=True, strict=True)
        try:
            for cells in reader:
                if any(map(str.strip, cells)):
                    yield start + reader.line_num - 1, cells
                elif any(cells) or not cells:
                    continue
                else:  # Or every value of a row is missing, which looks the same.
                    blank.append(start + reader.line_num - 1)
        except csv.Error as error:
            line = start + reader.line_num - 1
            raise ValueError(f"line {line} can't be read ({error}); check its quotes") from None

    def _sniff(self, line: str) -> str:
        candidates = "\t;|,".replace(self._options.decimal or ".", "")
        sniffer = csv.Sniffer()
        sniffer.preferred = list(candidates)  # A comma comes last, since it may be within a cell.
        try:
            return sniffer.sniff(line.strip("\r\n"), candidates).delimiter
        except csv.Error:  # There is one column, or spaces are between them.
            spaced = not self._options.header or line.startswith("# ")
            return " " if spaced or not {"csv", "tsv"} & {*self._name.split(".")} else "\t"

    def _lines(self, after: int) -> Iterator[tuple[int, str]]:
        from fsspec.core import OpenFile  # fsspec is slow to import.
        from fsspec.implementations.local import LocalFileSystem

        options, packed = self._options, COMPRESSIONS.get(Path(self._name).suffix)
        with OpenFile(LocalFileSystem(), str(self._path), compression=packed) as stream:
            buffered = io.BufferedReader(stream)
            encoding = options.encoding or json.detect_encoding(buffered.peek(4)[:4])
            text = io.TextIOWrapper(buffered, encoding, errors="replace", newline="")
            for number, line in itertools.islice(enumerate(text, 1), after, None):
                if "\N{REPLACEMENT CHARACTER}" in line:
                    raise ValueError(
                        f"line {number} ({line.strip()[:40]!r}) isn't {encoding.upper()} text; "
                        "save the file as UTF-8, or name its encoding, as in --encoding cp1252"
                    )
                comment = not options.header and line.split(maxsplit=1)[:1] == ["#"]
                yield number, "\n" if comment else line.removeprefix("\ufeff")


def _require_whole_frames(path: Path) -> None:
    """zstandard's reader takes the end of a cut file for the end of its data."""
    frame, decompressor = None, zstandard.ZstdDecompressor()
    with path.open("rb") as file:
        while data := file.read(2048):  # So little that it can't expand to much.
            while data:
                frame = frame or decompressor.decompressobj()
                frame.decompress(data)
                frame, data = (None, frame.unused_data) if frame.eof else (frame, b"")
    if frame is not None:
        raise ValueError("it is truncated")


def _float(text: str, decimal_comma: bool) -> float | None:
    if "_" in text or (decimal_comma and "." in text):
        return None
    text = text.replace("\N{MINUS SIGN}", "-")
    try:
        return float(text.replace(",", ".") if decimal_comma else text)
    except ValueError:
        return None
