"""Formats names, counts and untrusted text for error messages and printed output."""

from __future__ import annotations

from collections.abc import Iterable, Sequence


def listed(items: Sequence[str], most: int = 5) -> str:
    """Joins the first `most` items and counts the rest, as in "a, b, c and 7 more".

    An empty list gives "nothing".
    """
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(items[:most]) + more or "nothing"


def quoted(names: Iterable[str]) -> str:
    """Lists the first few names, each in quotes, and counts the rest. A set is sorted first."""
    ordered = sorted(names) if isinstance(names, set | frozenset) else names
    return listed([repr(name) for name in ordered], 12)


def counted(number: int, noun: str, plural: str = "") -> str:
    """Returns a number with its noun, as in "1 trace" or "2,000 traces"."""
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def printable(text: object) -> str:
    """Escapes line breaks and control characters, so that stored text can't act on a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))
