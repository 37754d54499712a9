"""How large things may be. Writers refuse to pass these limits, and readers to follow."""

from typing import Any

from tracestore.errors import UnstorableError

TRACE_BYTES = 512 << 20
BLOCK_BYTES = 640 << 20
BLOCK_TRACES = 1 << 16
VARIABLES = 1 << 20
#: The uncontrolled choices of a run that its trace leaves out, unless the run has a `max_length`.
PRUNED_CHOICES = 1 << 24
#: The columns of a table, or the arrays of a file.
COLUMNS = 500_000
ADDRESS_LENGTH = 1 << 16
NESTING = 32
DIMENSIONS = 24
RECORD_BYTES = 512 << 20
JSON_ITEMS = 1 << 22
SHELF_TRACES = (1 << 32) - 1
#: Far denser than a shelf can be. It keeps a small file from claiming billions of traces.
TRACES_PER_BYTE = 16


def check(what: str, found: int, limit: int) -> None:
    if found > limit:
        raise UnstorableError(f"{what} is {found:,}, past the limit of {limit:,}")


def check_columns(count: int) -> None:
    """Raises if a file has too many columns or arrays. A reader asks before it looks at each."""
    if count > COLUMNS:
        raise UnstorableError(
            f"it has over {COLUMNS:,} columns or arrays, which is the limit; save such wide "
            "data as one array with a row for each trace, in an .npy or HDF5 file"
        )


def check_nesting(what: str, value: Any) -> None:
    """Raises if a JSON value is nested too deeply. It doesn't recurse, so any depth is safe."""
    level = [value]
    for _ in range(NESTING + 1):
        holders = (each for each in level if isinstance(each, list | dict))
        level = [x for each in holders for x in (each.values() if isinstance(each, dict) else each)]
        if not level:
            return
    raise UnstorableError(f"the nesting of {what} is past the limit of {NESTING}")


def check_items(text: bytes) -> None:
    """Raises if JSON text has too many items, since each may take thirty times its size in
    memory."""
    if len(text) > JSON_ITEMS:
        marks = sum(map(text.count, (b",", b"[", b"{")))
        check("the number of commas and opening brackets in a JSON value", marks, JSON_ITEMS)
