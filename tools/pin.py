"""Prints constraints.txt: every package that the dev extra needs, at the version installed here.

`make pins` runs this in a new environment that has the newest releases.
"""

import configparser
import sys
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

HEADER = """\
# Every package that `make demo` and `make test` install. `make pins` renews them all, except torch.
# The package's own ranges, in setup.cfg, stay wide."""


def requirements() -> list[Requirement]:
    """Returns what the package, its dev extra and its build require, directly or not."""
    setup = configparser.ConfigParser()
    setup.read(Path(__file__).parents[1] / "setup.cfg")
    waiting = [*map(Requirement, ["tracestore[dev]", "pip", "setuptools"])]
    found = set(waiting)
    while waiting:
        new = set(_required_by(waiting.pop(), setup)) - found
        found |= new
        waiting += new
    return [each for each in found if each.name != "tracestore"]


def _required_by(package: Requirement, setup: configparser.ConfigParser) -> list[Requirement]:
    if package.name == "tracestore":
        extras = [setup["options.extras_require"][extra] for extra in package.extras]
        lines = "\n".join([setup["options"]["install_requires"], *extras]).splitlines()
    else:
        try:
            lines = metadata.requires(package.name) or []
        except metadata.PackageNotFoundError:
            return []  # setup.cfg has gained a package since this environment was made.
    listed = [Requirement(line) for line in lines if line]
    # The GPU libraries, which have markers, differ between builds of torch and are left to it.
    extras = [] if package.name == "torch" else ["", *package.extras]
    return [
        each
        for each in listed
        if not each.marker or any(each.marker.evaluate({"extra": extra}) for extra in extras)
    ]


def pin(name: str) -> str:
    """Returns the line that pins an installed package, without a local version such as +cpu."""
    about = metadata.metadata(name)
    line = f"{name}=={about['Version'].partition('+')[0]}"
    if "3.11.99" in SpecifierSet(about.get("Requires-Python", "")):
        return line
    # `make demo` also runs on an older Python than this release supports.
    return f'{line}; python_version >= "3.{sys.version_info.minor}"'


if __name__ == "__main__":
    names = sorted({canonicalize_name(each.name) for each in requirements()})
    print(HEADER, *map(pin, names), sep="\n")
