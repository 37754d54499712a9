"""The libraries that only some formats need."""

from __future__ import annotations

import importlib
from typing import Any


def require(module: str, package: str, purpose: str) -> Any:
    """Imports a module, or says how to install it."""
    try:
        importlib.import_module(module.partition(".")[0])
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{purpose} need {package} ({error}); install it with `pip install {package}`"
        ) from None
