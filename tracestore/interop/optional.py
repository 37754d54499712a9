"""Imports the optional libraries that only some formats need."""

from __future__ import annotations

import importlib
from typing import Any


def require(module: str, package: str, purpose: str) -> Any:
    """Imports a module, or raises an ImportError that says to install `package`.

    `purpose` is the plural subject of the message, such as "HDF5 files".
    """
    try:
        importlib.import_module(module.partition(".")[0])
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{purpose} need {package} ({error}); install it with `pip install {package}`"
        ) from None
