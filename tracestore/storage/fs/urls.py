"""Takes URLs apart, and removes credentials from URLs and messages."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote, unquote

GZIP_SUFFIXES = (".gz", ".tgz", ".gzip")

_LINK = re.compile(r"::(?=[a-z][\w+.-]*://)", re.I)
# A password may hold a slash, as AWS secrets do. Digits and a slash after the colon are a port.
_USERINFO = re.compile(r"(?<=://)(?:[^/@\[]*:(?!\d+(?:[/?]|$)).*|[^/?]*)@")
_URL_IN_TEXT = re.compile(r"[a-z][\w+.-]*://[^\s'\"]+", re.I)
_SHORTEST_SECRET = 4


def is_http(url: str) -> bool:
    return re.match(r"(\w+::)*https?://", url, re.I) is not None


def last_scheme(url: str) -> str:
    """Returns a URL's scheme. For a chain such as zip://a::s3://b, it returns the last one."""
    return _LINK.split(url)[-1].partition("://")[0].lower()


def escape(url: str) -> str:
    """Escapes what an HTTP URL can't hold, such as a space, and keeps the escapes that it has."""
    *outer, link = _LINK.split(url)
    if not (parts := re.fullmatch(r"(https?://[^/?#]*)(.*)", link, re.I | re.S)):
        return url
    import yarl

    rest = quote(re.sub(r"%(?![0-9a-fA-F]{2})", "%25", parts[2]), safe="%/?#[]@:!$&'()*+,;=")
    return "::".join([*outer, str(yarl.URL(parts[1])) + rest])


def redact(url: str) -> str:
    """Returns a URL without its user, password and query. A path is returned unchanged."""
    if "://" not in url or url.startswith("file://"):
        return url
    return "::".join(split_query(_USERINFO.sub("", link, 1))[0] for link in _LINK.split(url))


def split_query(url: str) -> tuple[str, str]:
    """Splits a URL into its base and its query. Outside HTTP, a lone `?` is part of a glob."""
    match = re.search(r"[?#]" if is_http(url) else r"\?[^/?]*=", url)
    return (url[: match.start()], url[match.start() :]) if match else (url, "")


def scrub(text: str, url: str, options: Mapping[str, Any]) -> str:
    """Removes the credentials of `url` and the values of `options` from a library's message."""
    text = _URL_IN_TEXT.sub(lambda match: redact(match[0]), text)
    secrets = set(_strings(options))
    for link in _LINK.split(url):
        if userinfo := _USERINFO.search(link):
            secrets.update(re.split("[:/]", userinfo[0][:-1]))
        secrets.update(pair.split("=", 1)[-1] for pair in split_query(link)[1][1:].split("&"))
    forms = {form for each in secrets for form in (each, unquote(each), quote(each, safe=""))}
    for form in sorted(forms, key=len, reverse=True):
        if len(form) >= _SHORTEST_SECRET:
            text = text.replace(form, "***")
    return text


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield from (value, *value.split()[-1:])  # The last word is the token in "Bearer TOKEN".
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _strings(item)
