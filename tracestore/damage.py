"""Turns the exceptions of decoders and file libraries into errors that name the damaged file."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

from tracestore.errors import CorruptDatasetError, TraceStoreError, UnstorableError

#: The exceptions that mean malformed bytes, whichever decoder raises them.
_MALFORMED = (
    ValueError,
    EOFError,
    RecursionError,
    NotImplementedError,
    zipfile.BadZipFile,
    zlib.error,
)


@contextmanager
def reporting_damage(where: object, *library_errors: type[Exception]) -> Iterator[None]:
    """Reports a failure to decode as a CorruptDatasetError whose message starts with `where`.

    A CorruptDatasetError or UnstorableError keeps its class and gains the same prefix, so nested
    uses give a path such as "shard.tar: 001.npz: the array 'x': ...".

    Args:
        where: The file, or the part of a file, that is being read.
        library_errors: Other exceptions by which the library in use reports damage. An OSError
            with an errno is never damage, because it comes from the disk or the network.
    """
    try:
        yield
    except (CorruptDatasetError, UnstorableError) as error:
        raise type(error)(f"{where}: {error}") from None
    except _MALFORMED as error:
        raise CorruptDatasetError(f"{where}: {str(error) or 'it ends early'}") from None
    except library_errors as error:
        if isinstance(error, TraceStoreError) or (isinstance(error, OSError) and error.errno):
            raise
        raise CorruptDatasetError(
            f"{where}: it is damaged, or in another format ({type(error).__name__}: {error})"
        ) from error
