"""Bounded retries, and the errors that come out of them."""

from __future__ import annotations

import errno
import logging
import math
import os
import random
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from tracestore.storage.fs.urls import redact, scrub

logger = logging.getLogger(__name__)
T = TypeVar("T")

_FIRST_DELAY, _LONGEST_DELAY = 0.25, 10.0
_LASTING = (
    FileNotFoundError,
    PermissionError,
    IsADirectoryError,
    NotADirectoryError,
    ImportError,
    TypeError,
    ValueError,
)
# botocore's own, by name, since it may not be installed.
_LASTING_BY_NAME = {
    "NoCredentialsError": PermissionError,
    "PartialCredentialsError": PermissionError,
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


def timeout() -> float:
    """For how many seconds a server may be silent."""
    return _setting("TRACESTORE_TIMEOUT", 30, minimum=0.001)


def retrying(attempt: Callable[[], T], url: str, options: Mapping[str, Any]) -> T:
    """Calls until it works. Raises ConnectionError if it never does, and at once an error that
    waiting wouldn't mend."""
    retries, failures = int(_setting("TRACESTORE_RETRIES", 5, minimum=0)), 0
    while True:
        try:
            return attempt()
        except Exception as error:
            kind, why = _classify(error)
        # Outside the handler: a chained error would carry the whole URL into the traceback.
        message = f"can't read {redact(url)}: {scrub(why, url, options)}"
        if kind is not ConnectionError:
            raise kind(message)
        if (failures := failures + 1) > retries:
            raise ConnectionError(f"{message}; gave up after try {failures} (TRACESTORE_RETRIES)")
        logger.warning("%s; trying again", message)
        # Jitter keeps ranks from returning together, and leaves the global generator alone.
        delay = min(_FIRST_DELAY * 2 ** min(failures - 1, 16), _LONGEST_DELAY)
        time.sleep(delay * random.SystemRandom().uniform(0.5, 1))


def _classify(error: Exception) -> tuple[type[Exception], str]:
    name, status = type(error).__name__, getattr(error, "status", None)
    if isinstance(status, int) and status >= 400:
        otherwise = ConnectionError if status >= 500 else OSError
        return _BY_STATUS.get(status, otherwise), f"the server answered {status}"
    if isinstance(error, FileNotFoundError):
        return FileNotFoundError, "it doesn't exist"
    if isinstance(error, ImportError):
        return ImportError, f"{error} (tracestore's s3 and http extras cover those schemes)"
    if "Timeout" in name:
        return ConnectionError, "the server was silent for too long (TRACESTORE_TIMEOUT)"
    why = f"{name}: {error}"
    if getattr(error, "errno", None) == errno.EINVAL:  # How s3fs reports a bad request.
        return OSError, why
    lasting = (kind for kind in _LASTING if isinstance(error, kind))
    return next(lasting, _LASTING_BY_NAME.get(name, ConnectionError)), why


def _setting(name: str, default: float, minimum: float) -> float:
    text = os.environ.get(name) or default
    try:
        if minimum <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise ValueError(f"{name} must be a number of at least {minimum}, not {text!r}")
