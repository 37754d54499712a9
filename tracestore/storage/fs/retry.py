"""Retries failed requests a bounded number of times, and turns their errors into OSErrors."""

from __future__ import annotations

import errno
import logging
import math
import os
import random
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar

from tracestore.storage.fs.urls import redact, scrub

logger = logging.getLogger(__name__)
T = TypeVar("T")
E = TypeVar("E", bound=OSError)


class RefusedReplyError(OSError):
    """Raised when a server's reply can't be used, and asking again would give the same reply."""


class FileChangedError(OSError):
    """Raised when a file was replaced during its download."""


_FIRST_DELAY, _LONGEST_DELAY = 0.25, 10.0
#: A server that asks for a longer wait than this many seconds is given up on.
_LONGEST_WAIT = 600
#: Trying again doesn't help after these errors.
_PERMANENT = (
    FileNotFoundError,
    PermissionError,
    IsADirectoryError,
    NotADirectoryError,
    ImportError,
    TypeError,
    ValueError,
)
# The permanent errors of botocore and google-auth are listed by name, since neither package need be
# installed.
_PERMANENT_BY_NAME = {
    "NoCredentialsError": PermissionError,
    "PartialCredentialsError": PermissionError,
    "DefaultCredentialsError": PermissionError,
    "RefreshError": PermissionError,
    "ParamValidationError": ValueError,
    "ProfileNotFound": ValueError,
}
_BY_STATUS = {
    401: PermissionError,
    403: PermissionError,
    404: FileNotFoundError,
    408: ConnectionError,
    410: FileNotFoundError,
    429: ConnectionError,
}
_ERRNOS: dict[type[OSError], int] = {
    FileNotFoundError: errno.ENOENT,
    PermissionError: errno.EACCES,
}


def timeout() -> float:
    """Returns the number of seconds for which a server may be silent."""
    return _setting("TRACESTORE_TIMEOUT", 30, minimum=0.001)


def retrying(attempt: Callable[[], T], url: str, options: Mapping[str, Any]) -> T:
    """Calls `attempt` until it succeeds, with growing delays, and returns its result.

    Raises ConnectionError after the last retry. A permanent error, such as a missing file, is
    raised at once. Messages name `url`, and never the credentials in it or in `options`.
    """
    retries, failures = int(_setting("TRACESTORE_RETRIES", 5, minimum=0)), 0
    while True:
        try:
            return attempt()
        except MemoryError:
            raise
        except Exception as error:
            kind, why = _classify(error)
            wait = _retry_after(error)
        # This is outside the handler, since a chained error would show the whole URL.
        message = f"can't read {redact(url)}: {scrub(why, url, options)}"
        if kind is ConnectionError:
            if (failures := failures + 1) > retries:
                message += f"; gave up after try {failures} (TRACESTORE_RETRIES)"
            elif wait > _LONGEST_WAIT:
                message += f", and asks to try again in {wait:,.0f} seconds"
            else:
                logger.warning("%s; trying again%s", message, f" in {wait:.0f} s" if wait else "")
                # Jitter keeps ranks from returning together, and leaves the global generator alone.
                delay = min(_FIRST_DELAY * 2 ** min(failures - 1, 16), _LONGEST_DELAY)
                time.sleep(wait + delay * random.SystemRandom().uniform(0.5, 1))
                continue
        failure = kind(message)
        raise with_errno(failure) if isinstance(failure, OSError) else failure


def with_errno(error: E) -> E:
    """Sets an error's errno, which distinguishes it from a decoder's OSError about bad bytes."""
    error.errno = _ERRNOS.get(type(error), errno.EIO)
    return error


def _classify(error: BaseException) -> tuple[type[Exception], str]:
    """Returns the class of error to raise and the reason. ConnectionError means "try again"."""
    if isinstance(error, RefusedReplyError | FileChangedError):
        return type(error), str(error)
    cause, (status, _) = error.__cause__, _response(error)
    # fsspec reports any failure to learn about a file over HTTP as a missing file.
    if isinstance(error, FileNotFoundError) and cause and _is_from_the_network(cause):
        return _classify(cause)
    name = type(error).__name__
    why = f"{name}: {error}"
    # A proxy's answer says nothing about the file.
    if name == "ClientHttpProxyError" or status == 407:
        refused = status in (401, 403, 407)
        return PermissionError if refused else ConnectionError, f"the proxy answered {status}"
    if isinstance(error, FileNotFoundError):
        return FileNotFoundError, "it doesn't exist"
    if isinstance(error, ImportError):
        return ImportError, f"{error} (tracestore's s3, gcs and http extras cover those schemes)"
    if "Timeout" in name:
        return ConnectionError, "the server was silent for too long (TRACESTORE_TIMEOUT)"
    if status >= 400:
        otherwise = ConnectionError if status >= 500 else OSError
        kind = PermissionError if isinstance(error, PermissionError) else otherwise
        detail = "" if _is_from_the_network(error) else f" ({error})"
        return _BY_STATUS.get(status, kind), f"the server answered {status}{detail}"
    # This is how gcsfs reports a 403.
    if type(error) is OSError and str(error).startswith("Forbidden"):
        return PermissionError, " ".join(str(error).split())
    permanent = (kind for kind in _PERMANENT if isinstance(error, kind))
    return next(permanent, _PERMANENT_BY_NAME.get(name, ConnectionError)), why


def _is_from_the_network(error: BaseException) -> bool:
    return type(error).__module__.startswith("aiohttp") or "Timeout" in type(error).__name__


def _response(error: BaseException | None) -> tuple[int, Mapping[str, str]]:
    """Returns the HTTP status and headers behind an error or its causes, or else 0 and none."""
    while error is not None:
        match vars(error):
            case {"status": int(status), "headers": headers}:  # aiohttp
                return status, headers or {}
            case {"response": {"ResponseMetadata": {"HTTPStatusCode": int(status)} as metadata}}:
                return status, metadata.get("HTTPHeaders", {})  # botocore
            case {"code": int(status), "message": _}:  # gcsfs
                return status, {}
        error = error.__cause__
    return 0, {}


def _retry_after(error: BaseException) -> float:
    """Returns the seconds that a server asks to wait, which it gives as a number or as a date."""
    text = _response(error)[1].get("retry-after", "").strip()
    if text.isdecimal():
        return float(text)
    with suppress(ValueError, TypeError):
        return max((parsedate_to_datetime(text) - datetime.now(UTC)).total_seconds(), 0)
    return 0


def _setting(name: str, default: float, minimum: float) -> float:
    """Returns the number in an environment variable, or `default` if it isn't set."""
    text = os.environ.get(name) or default
    try:
        if minimum <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise ValueError(f"{name} must be a number of at least {minimum}, not {text!r}")
