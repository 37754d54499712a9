"""Tells a row of units, such as `kg,m/s,[mag]`, from a row of names or a failed run."""

from __future__ import annotations

import re
from collections.abc import Sequence

_SYMBOL = r"[pnuµμmcdhkMGT]?(m|s|g|l|L|A|K|N|V|W|J|T|Hz|Pa|eV|mol|rad|bar|pc|yr|Jy|Ω|B|Wh)"
_NAME = (
    r"(?i:(sec|second|min|minute|hr|hour|day|week|month|year|deg|degree|radian|met(er|re)|count"
    r"|unit|percent|mile|lb|volt)s?|h|d|ft|in|au|a\.u\.|arb\.?|mag|msun|db|ppm|rpm|psi|kelvin"
    r"|deg ?[cf]|usd|eur|none|unitless|dimensionless|1)"
)
_FACTOR = rf"({_SYMBOL}|{_NAME}|°[CF]?|[%‰$€Å])(\^?-?\d|[²³])?"
_UNIT = re.compile(rf"[-=\u2013\u2014]*|\[.*\]|\(.*\)|{_FACTOR}([/*·. ]{_FACTOR}){{0,5}}")
#: These stand for no unit, but just as well for no value.
_BLANK = re.compile(r"[-\u2013\u2014]|none|1", re.IGNORECASE)


def are_units(cells: Sequence[str]) -> bool:
    """Says whether at least half of some cells are units, of which one can't be a value."""
    units = [cell for cell in cells if _UNIT.fullmatch(cell)]
    return not all(map(_BLANK.fullmatch, units)) and 2 * len(units) >= len(cells)
