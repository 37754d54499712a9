"""Keeps passwords and paths out of what is stored or published, since datasets get shared."""

from __future__ import annotations

import hashlib
import re

# Matches a string or bytes literal as `repr` writes it. In a description that was shortened, the
# last literal may lack its closing quote.
_LITERAL = re.compile(r"""b?(['"])(?:\\.|(?!\1)[^\\])*?(?:(\1)|\\?(?=\.\.\. [0-9a-f]{16}\)?$))""")
_FOLDERS = re.compile(r"(?<![\w/.*])(?:file://|~\w*)?/(?:[^\s/'\"]+(?: [^\s/'\"]+)?/)+")


def without_text(description: str) -> str:
    """Replaces each string literal in the description of a call or a value by a digest.

    For example, `f(3, key='secret')` becomes `f(3, key=<text 1a2b...>)`. A second call changes
    nothing.
    """

    def replacement(literal: re.Match[str]) -> str:
        if literal[2] is None:
            return "<text>"  # The digest that follows a shortened description covers it.
        return f"<text {hashlib.sha256(literal[0].encode(errors='replace')).hexdigest()[:16]}>"

    return _LITERAL.sub(replacement, description)


def without_folders(message: str) -> str:
    """Shortens each absolute path in a message to its last name, as in `.../table.csv`."""
    return _FOLDERS.sub(".../", message)
