"""Sets the limits on sizes. Writers refuse to exceed them, and readers refuse files that do."""

from typing import Any

from tracestore.errors import UnstorableError

TRACE_BYTES = 512 << 20
BLOCK_BYTES = 640 << 20
BLOCK_TRACES = 1 << 16
VARIABLES = 1 << 20
#: The most uncontrolled choices that pruning may drop from one run, unless it has a `max_length`.
PRUNED_CHOICES = 1 << 24
#: The most columns in an imported table, or arrays in an imported file.
COLUMNS = 500_000
ADDRESS_LENGTH = 1 << 16
NESTING = 32
DIMENSIONS = 24
RECORD_BYTES = 512 << 20
JSON_ITEMS = 1 << 22
SHELF_TRACES = (1 << 32) - 1
#: No real shelf is nearly this dense. The limit keeps a small file from claiming billions of
#: traces.
TRACES_PER_BYTE = 16


def check(what: str, found: int, limit: int) -> None:
    """Raises UnstorableError if `found` exceeds `limit`. `what` names the quantity."""
    if found > limit:
        raise UnstorableError(f"{what} is {found:,}, past the limit of {limit:,}")


def check_columns(count: int) -> None:
    """Raises if a file has too many columns or arrays. Call it before reading any of them."""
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
    """Raises if JSON text has too many items. Parsed, an item may take 30 times its size."""
    if len(text) > JSON_ITEMS:
        marks = sum(map(text.count, (b",", b"[", b"{")))
        check("the number of commas and opening brackets in a JSON value", marks, JSON_ITEMS)
