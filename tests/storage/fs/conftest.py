import os

import pytest

from tracestore.storage.fs import retry


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Gives each test a cache of its own, quick retries and no proxy."""
    monkeypatch.setenv("TRACESTORE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("TRACESTORE_RETRIES", "3")
    monkeypatch.setattr(retry, "_FIRST_DELAY", 0.001)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    return tmp_path / "cache"
