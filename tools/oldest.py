"""Prints a constraints file that holds each package of setup.cfg at its lower bound.

`make test-oldest` installs these versions and tests them.
"""

import configparser
from pathlib import Path

from packaging.requirements import Requirement


def lower_bounds() -> dict[str, str | None]:
    """Returns the lower bound of each package that users install, or None if it has none."""
    setup = configparser.ConfigParser()
    setup.read(Path(__file__).parents[1] / "setup.cfg")
    extras = [lines for name, lines in setup["options.extras_require"].items() if name != "dev"]
    lines = "\n".join([setup["options"]["install_requires"], *extras]).splitlines()
    bounds: dict[str, str | None] = {}
    for package in map(Requirement, filter(None, lines)):
        lowest = next((each.version for each in package.specifier if each.operator == ">="), None)
        bounds[package.name] = lowest or bounds.get(package.name)
    return bounds


if __name__ == "__main__":
    print(*(f"{name}=={version}" for name, version in lower_bounds().items()), sep="\n")
