"""Creates the fsspec file system for a URL, with the settings that its kind of store needs."""

from __future__ import annotations

import os
import urllib.request
from collections.abc import Callable
from typing import Any

import fsspec
from fsspec.utils import tokenize

from tracestore.storage.fs.retry import timeout
from tracestore.storage.fs.urls import escape, last_scheme

Options = dict[str, Any]

# A forked child makes its own clients, but keeps those of its parent alive: collecting one would
# close its sockets in the event loop that the two processes share.
_clients: dict[str, Any] = {}


def client_options(url: str, options: Options) -> Options:
    """Returns the user's storage options, with defaults added for the URL's kind of store."""
    scheme = last_scheme(url)
    with_defaults = _DEFAULTS.get(scheme, dict)
    if url.lower().startswith(f"{scheme}://"):
        return with_defaults(options)
    # A chain, such as zip://name::https://host/all.zip, has options for each link.
    return {**options, scheme: with_defaults(options.get(scheme, {}))}


def connect(url: str, options: Options) -> tuple[Any, str]:
    """Returns the file system of a URL and the path in it."""
    options = {**client_options(url, options), "skip_instance_cache": True}
    system, path = fsspec.core.url_to_fs(escape(url), **options)
    if speaks(system, "s3"):
        system.retries = 1
    key = tokenize(os.getpid(), type(system), system.storage_args, system.storage_options)
    return _clients.setdefault(key, system), path


def speaks(system: Any, protocol: str) -> bool:
    """Returns whether a file system uses a protocol itself, and isn't a cache in front of one."""
    own = type(system).protocol
    return protocol in ([own] if isinstance(own, str) else own)


def _http(options: Options) -> Options:
    # Quoting a URL anew, be it the user's or that of a redirect, would break its signature.
    client = {"timeout": _timeouts(), "trust_env": _has_proxy(), "requote_redirect_url": False}
    client.update(options.get("client_kwargs", {}))
    return {"encoded": True, **options, "client_kwargs": client}


def _s3(options: Options) -> Options:
    # s3fs and botocore each retry too, which would multiply the tries.
    once = {"total_max_attempts": 1}
    config = {"connect_timeout": timeout(), "read_timeout": timeout(), "retries": once}
    return {**options, "config_kwargs": {**config, **options.get("config_kwargs", {})}}


def _gcs(options: Options) -> Options:
    session = {"trust_env": _has_proxy(), **options.get("session_kwargs", {})}
    limits = session.get("timeout") or _timeouts()
    return {"requests_timeout": limits, **options, "session_kwargs": session}


def _timeouts() -> Any:
    """Returns aiohttp's limits on silence, in place of its five minutes for a whole download."""
    import aiohttp

    return aiohttp.ClientTimeout(total=None, sock_connect=timeout(), sock_read=timeout())


def _has_proxy() -> bool:
    """Returns whether the environment names a proxy.

    `trust_env` is set only then, since it also makes aiohttp log in with ~/.netrc.
    """
    return bool(urllib.request.getproxies().keys() & {"http", "https"})


_DEFAULTS: dict[str, Callable[[Options], Options]] = {
    "http": _http,
    "https": _http,
    "s3": _s3,
    "s3a": _s3,
    "gs": _gcs,
    "gcs": _gcs,
}
