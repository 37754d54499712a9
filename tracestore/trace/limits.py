"""How large things may be. Writers refuse to pass these limits, and readers to follow."""

from tracestore.errors import UnstorableError

TRACE_BYTES = 512 << 20
BLOCK_BYTES = 640 << 20
BLOCK_TRACES = 1 << 16
VARIABLES = 1 << 20
ADDRESS_LENGTH = 1 << 16
NESTING = 32
DIMENSIONS = 24
RECORD_BYTES = 512 << 20


def check(what: str, found: int, limit: int) -> None:
    if found > limit:
        raise UnstorableError(f"{what} is {found:,}, past the limit of {limit:,}")
