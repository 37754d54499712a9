"""Distinguishes the rows of a text table from its comments and other lines."""

from __future__ import annotations

import csv
import io
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tracestore.interop.arrays.text.files import MOST_CHARACTERS, Chunk, Line, too_long
from tracestore.interop.arrays.text.numbers import SPOILED_NUMBER, is_number, is_word

COMMENT_MARKS = ("#", "%", "//", "!")
NOT_A_ROW = "if that line is no row of the table, put # before it"
NUMBER_STARTS = frozenset("0123456789-")
#: Matches a spreadsheet's error values, in any language: #N/A, #DIV/0!, #WERT!.
SPREADSHEET_ERROR = re.compile(r"#N/[AD]|#NV|#[¡¿]?[A-ZÀ-Ý/0]+[!?]")
_RULE = re.compile(r"[+|]?[-=_]{3}[-=_+| ]*")  # Matches a horizontal rule.


class Role(Enum):
    """Classifies a line below the header."""

    ROW = "row"
    EMPTY = "row of empty cells"
    RAGGED = "line with too many or too few cells"
    COMMENT = "comment"
    HEADER = "repeated header"
    FOOTER = "footer"


class Record(NamedTuple):
    """Holds one line, the lines that a quoted cell joins, or several consecutive plain rows.

    Attributes:
        line: The number of its first line.
        text: Its text. For a row, this is normalized so that pyarrow can parse it.
        rows: The number of rows that it holds.
    """

    line: int
    text: str
    role: Role
    rows: int = 1


def split(text: str, more: Iterator[Line], separator: str, *, strict: bool = True) -> list[str]:
    """Returns the cells of a line. While a quote is open, further lines are taken from `more`."""

    def lines() -> Iterator[str]:
        yield text
        size = len(text)
        for number, line in more:
            if (size := size + len(line)) > MOST_CHARACTERS:
                raise too_long(number)
            yield line

    texts: Iterator[str] = lines()
    if separator == " ":
        texts = (re.sub(r"\s", " ", line.strip()) for line in texts)
    reader = csv.reader(texts, delimiter=separator, skipinitialspace=True, strict=strict)
    return [cell.strip() for cell in next(reader, [])]


def bad_quotes(line: int, error: csv.Error) -> ValueError:
    return ValueError(f"line {line} can't be read ({error}); check its quotes")


def has_comment_mark(line: str, separator: str) -> bool:
    return line.lstrip(" " if separator == "\t" else " \t").startswith(COMMENT_MARKS)


def filled(cells: Sequence[str]) -> int:
    """Returns the number of cells up to the last one that isn't empty."""
    return next((n for n in range(len(cells), 0, -1) if cells[n - 1]), 0)


@dataclass(frozen=True)
class TableLayout:
    """Describes how a table is laid out in its file, and splits its lines into records.

    Attributes:
        names: The name of each column. All are empty if the table has no header.
        first_line: The number of the header's line, or without a header of the first row's.
        start: The number of lines before the rows.
        labelled: Whether the first column holds text.
        tagged: The columns that are known to hold text, from the user or from all the first rows.
    """

    separator: str
    names: tuple[str, ...]
    first_line: int
    start: int
    labelled: bool
    tagged: frozenset[int]

    @cached_property
    def delimiter(self) -> str:
        """Returns the separator in a record's text, which must be a single byte for pyarrow."""
        return self.separator if self.separator.isascii() else ","

    def records(self, chunks: Iterator[Chunk]) -> Iterator[Record]:
        """Yields a record for each non-blank line, or for the lines that belong together.

        pyarrow can't handle comments, runs of spaces, spaces before a quote, or rows of different
        lengths. Lines with these are rewritten, and all others are passed on unchanged.
        """
        waiting: deque[Line] = deque()

        def further() -> Iterator[Line]:
            while waiting or (chunk := next(chunks, None)):
                if not waiting and chunk:
                    waiting.extend(chunk.lines())
                yield waiting.popleft()

        for chunk in chunks:
            if run := self._plain_run(chunk):
                yield Record(chunk.first, run, Role.ROW, chunk.length)
                continue
            waiting.extend(chunk.lines())
            while waiting:
                if record := self._record(*waiting.popleft(), further):
                    yield record

    def _plain_run(self, chunk: Chunk) -> str | None:
        """Returns a chunk's text if all its lines are unquoted rows that start with a number."""
        text = chunk.text.replace("\r\n", "\n") if "\r" in chunk.text else chunk.text
        text = text.removesuffix("\n")
        if any(mark in text for mark in '"#\r') or not text.isascii():
            return None
        # The last line may be a footer.
        if self.separator != self.delimiter or text.endswith(self.separator):
            return None
        codes = np.frombuffer(f"\n{text}\n".encode(), np.uint8)
        starts = np.flatnonzero(codes == ord("\n"))[:-1] + 1
        gaps = np.add.reduceat(codes == ord(self.separator), starts, dtype=np.int32)
        whole = (gaps == len(self.names) - 1).all()
        plain = whole and NUMBER_STARTS.issuperset(codes[starts].tobytes().decode())
        if plain and self.separator == " ":  # Each cell has to be followed by exactly one blank.
            blank = codes <= ord(" ")
            tabs = np.count_nonzero(blank) > len(starts) * len(self.names) + 1
            plain = not tabs and not (blank[1:] & blank[:-1]).any()
        return text if plain else None

    def _record(
        self, number: int, line: str, further: Callable[[], Iterator[Line]]
    ) -> Record | None:
        """Returns the record that starts with a line, or None if the line is blank."""
        separator, gaps, text = self.separator, len(self.names) - 1, line.rstrip("\r\n")
        if separator == " " and '"' not in text:
            text = " ".join(text.split())
        count = text.count(separator)
        if count > gaps and text.endswith(separator):
            text, count = text[:-1], count - 1
        if (
            count == gaps
            and separator == self.delimiter
            and (text[:1] in NUMBER_STARTS or self._starts_a_row(text))
            and "#" not in text
            and ('"' not in text or _is_simply_quoted(text, separator))
        ):
            return Record(number, text, Role.ROW)
        if not line.strip() and not count == gaps > 0:
            return None
        try:
            return Record(number, *self._tidy(number, line, further()))
        except csv.Error as error:
            raise bad_quotes(number, error) from None

    def _starts_a_row(self, text: str) -> bool:
        """Returns whether a line is surely no comment, no header and no row of empty cells."""
        start = text.lstrip(f'{self.separator}" \t')
        header = bool(self.names[0]) and start.startswith(self.names[0])
        return bool(start.strip()) and not header and not start.startswith(COMMENT_MARKS)

    def _tidy(self, number: int, line: str, more: Iterator[Line]) -> tuple[str, Role]:
        """Returns the text and the role of a record that can't be passed on as it is."""
        width = len(self.names)
        if has_comment_mark(line, self.separator) and self._is_comment(number, line.lstrip()):
            self._require_same_order(number, line)
            return line.strip(), Role.COMMENT
        cells = split(self._without_comment(line), more, self.separator)
        if not any(cells):
            return self.delimiter.join(['""'] * width), Role.EMPTY
        role = Role.ROW if filled(cells) <= width <= len(cells) else Role.RAGGED
        if role is Role.RAGGED and _RULE.fullmatch(line.strip()):
            return line.strip(), Role.COMMENT
        if role is Role.ROW:
            del cells[width:]
            if tuple(cells) == self.names and len(self.tagged) < width and not self.holds_only_text:
                role = Role.HEADER
        text = io.StringIO()
        csv.writer(text, delimiter=self.delimiter).writerow(cells)
        return text.getvalue().removesuffix("\r\n"), role

    @property
    def holds_only_text(self) -> bool:
        """Returns whether the table is one column of text, in which any line is a row."""
        return self.labelled and len(self.names) == 1

    def _is_comment(self, number: int, line: str) -> bool:
        """Returns whether a line with a comment mark is a comment, unlike #12 or #N/A."""
        cells, width = split(line, iter(()), self.separator, strict=False), len(self.names)
        fits = filled(cells) <= width <= len(cells)
        if SPREADSHEET_ERROR.fullmatch(cells[0]) and (fits or any(map(is_number, cells))):
            return False
        if not fits:
            return True
        values = [cell for n, cell in enumerate(cells) if n and cell and n not in self.tagged]
        spaced = line.lstrip("#")[:1].isspace()
        if 0 in self.tagged:
            return any(map(is_word, values)) or (spaced and width > filled(cells) == 1)
        # Excel fills a column that is too narrow for its number with hash signs.
        if spaced or all(is_word(cell) and cell.strip("#") for cell in values):
            return True
        if self.labelled:
            raise ValueError(
                f"line {number} ({line.strip()[:40]!r}) may be a row or a comment; start it with "
                f"# and a space if it is a comment, and {self.keep_labels} if it is a row"
            )
        return line.lstrip("%/!")[:1].isspace()

    def _require_same_order(self, number: int, comment: str) -> None:
        """Raises if a comment names the table's columns in another order.

        That happens when files from `numpy.savetxt`, whose headers are comments, are concatenated.
        """
        names = split(comment.lstrip("#% "), iter(()), self.separator, strict=False)
        if any(names) and tuple(names) != self.names and {*names} == {*self.names}:
            raise ValueError(
                f"line {number} names the columns in another order than line {self.first_line}; "
                "give each table a file of its own"
            )

    @property
    def keep_labels(self) -> str:
        """Returns the advice on how to import every labelled line as a row, whatever its label."""
        if self.names[0]:
            return f"pass --tag {self.names[0]!r}"
        return "name the first column and pass that name to --tag"

    def _without_comment(self, line: str) -> str:
        """Cuts off a comment that follows a whole row, unless it may be part of the last cell."""
        width, mark = len(self.names), re.search(r"\s#", line)
        if not mark or line.count('"', 0, mark.start()) % 2 or width - 1 in self.tagged:
            return line
        row, whole = (
            split(text, iter(()), self.separator, strict=False)
            for text in (line[: mark.start()], line)
        )
        ended = len(row) == width and (len(whole) > width or is_number(row[-1]))
        return line[: mark.start()] if ended else line

    def cells(self, text: str) -> list[str]:
        """Returns the cells in the text of a record."""
        return [cell.strip() for cell in next(csv.reader([text], delimiter=self.delimiter))]

    def ragged(self, number: int, text: str) -> ValueError:
        """Returns the error for a record with too many or too few cells."""
        cells = self.cells(text)
        fixes = ["correct it", "if cells are split wrongly, pass --separator"]
        if is_word(cells[0]) and not (self.labelled or SPOILED_NUMBER.fullmatch(cells[0])):
            fixes.insert(1, NOT_A_ROW)
        return ValueError(
            f"line {number} has {len(cells)} cells ({cells!r:.60}), but the table has "
            f"{len(self.names)} columns; {'; '.join(fixes)}"
        )


def count_rows(records: Iterable[Record]) -> int:
    return sum(record.rows for record in records)


def single_rows(records: Iterable[Record]) -> list[Record]:
    """Returns the same rows with one record each, splitting the records that hold several."""
    return [
        Record(number + n, line, role)
        for number, text, role, count in records
        for n, line in enumerate(text.split("\n") if count > 1 else [text])
    ]


def _is_simply_quoted(text: str, separator: str) -> bool:
    """Returns whether all quotes close within their cells, and none follows a space."""
    parts = text.split('"')
    return len(parts) % 2 == 1 and separator not in "".join(parts[1::2]) and ' "' not in text
