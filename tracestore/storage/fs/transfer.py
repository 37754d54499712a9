"""Accesses a URL with retries, and keeps its credentials out of pickles that may be saved."""

from __future__ import annotations

import os
import secrets
import traceback
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from tracestore.storage.fs.clients import connect
from tracestore.storage.fs.retry import retrying
from tracestore.storage.fs.urls import escape, is_http, redact, split_query

T = TypeVar("T")

#: The credentials that this process has left out of pickles, so that it can load those itself.
_pickled: dict[str, tuple[str, dict[str, Any]]] = {}
#: The modules that pickle an object to send it to a worker.
_SENDERS = {
    "multiprocessing.reduction",
    "distributed.protocol.pickle",
    "joblib.externals.loky.backend.reduction",
    "tracestore.simulate.model.pickling",
}
#: These options only say where the data is. The text of any other may be a secret.
_PUBLIC_OPTIONS = {"endpoint_url", "region_name", "profile", "project", "account_name", "host"}


class Remote:
    """Accesses a file or folder at a URL. Its `url` may hold credentials, so never print it."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self.url, self.options = url, dict(options)
        self._found: tuple[int, Any, str] | None = None
        self._token, self._lost_credentials = secrets.token_hex(8), False

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles without the credentials, unless the pickle is being sent to a worker."""
        public = redact(self.url), _public(self.options)
        if public == (self.url, self.options) or _is_for_a_worker():
            return Remote, (self.url, self.options)
        _pickled[self._token] = self.url, self.options
        return _unpickle, (self._token, *public)

    def call(self, operation: Callable[[Any, str], T], name: str = "") -> T:
        """Calls `operation(file_system, path)` with retries, for this URL or a `name` below it."""
        return self.retrying(lambda: operation(*self.resolve(name)), name)

    def ls(self, name: str = "") -> list[tuple[str, dict[str, Any]]]:
        """Returns the name and fsspec's details of each file and folder in a folder."""
        return self.call(_list, name)

    def retrying(self, attempt: Callable[[], T], name: str = "") -> T:
        """Calls `attempt` with retries, and explains a refusal that is due to lost credentials."""
        try:
            return retrying(attempt, self.url_of(name), self.options)
        except PermissionError as error:
            if not self._lost_credentials:
                raise
            raise PermissionError(
                f"{error}. This dataset comes from a pickle, which doesn't keep credentials; open "
                "it again with them, or give them in the environment"
            ) from None

    def url_of(self, name: str) -> str:
        """Returns the URL of a name below this one, keeping the query."""
        if not name:
            return self.url
        base, query = split_query(self.url)
        return f"{base.rstrip('/')}/{name}{query}"

    def resolve(self, name: str) -> tuple[Any, str]:
        """Returns the fsspec file system, and the path in it of this URL or a `name` below it."""
        if self._found is None or self._found[0] != os.getpid():
            self._found = os.getpid(), *connect(self.url, self.options)
        _, system, path = self._found
        system.invalidate_cache()  # A dataset may have grown since it was last listed.
        if not name or not path:
            return system, path or name
        if not is_http(path):
            return system, f"{path.rstrip('/')}/{name}"
        base, query = split_query(path)
        return system, escape(f"{base.rstrip('/')}/{name}{query}")


def _list(system: Any, path: str) -> list[tuple[str, dict[str, Any]]]:
    folder, found = path.strip("/"), system.ls(path, detail=True)
    if [(each["name"].lstrip("/"), each["type"]) for each in found] == [(folder, "file")]:
        raise NotADirectoryError("it is a file")
    # An object store may list the folder itself, as an empty object that marks it.
    named = ((each["name"].strip("/").removeprefix(folder).lstrip("/"), each) for each in found)
    return [(name, each) for name, each in named if name]


def _is_for_a_worker() -> bool:
    """Returns whether the current pickling was started by a module that sends to workers."""
    return any(f.f_globals.get("__name__") in _SENDERS for f, _ in traceback.walk_stack(None))


def _public(options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the options without those that may be credentials."""
    kept: dict[str, Any] = {}
    for name, value in options.items():
        if isinstance(value, Mapping):
            kept[name] = _public(value)
        elif isinstance(value, str) and name in _PUBLIC_OPTIONS:
            kept[name] = redact(value)
        elif value is None or isinstance(value, int | float):
            kept[name] = value
    return kept


def _unpickle(token: str, url: str, options: dict[str, Any]) -> Remote:
    remote = Remote(*_pickled.get(token, (url, options)))
    remote._lost_credentials = token not in _pickled
    return remote
