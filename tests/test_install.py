"""The package as users get it, and the environment that developers get."""

import runpy
import shutil
import subprocess

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from tests.support import ROOT, python

MODEL = """
import torch, tracestore as ts

def model():
    x = ts.sample("x", torch.distributions.Normal(0.0, 1.0))
    ts.observe("y", torch.distributions.Normal(x, 1.0))

if __name__ == "__main__":
    ts.save_dataset(model, "raw", 50, seed=0)
    print(ts.__file__, sum(map(len, ts.make_loader(ts.sort_dataset("raw", "sorted"), 16))))
"""


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_installed_copy_does_the_main_job(tmp_path, route):
    source, site, work = tmp_path / "source", tmp_path / "site", tmp_path / "work"
    shutil.copytree(ROOT / "tracestore", source / "tracestore")
    for name in ("setup.cfg", "pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    if route == "wheel":
        python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source)
        [requirement] = tmp_path.glob("*.whl")
    else:
        identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
        for step in (["init"], ["add", "."], [*identity, "commit", "-m", "Source"]):
            subprocess.run(["git", *step], cwd=source, check=True, capture_output=True)
        requirement = f"git+{source.as_uri()}"
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-compile"]
    python("-m", "pip", "install", *offline, "--target", site, requirement)

    work.mkdir()
    (work / "model.py").write_text(MODEL)
    outside = {"cwd": work, "env": {"PYTHONPATH": str(site)}}
    assert python("model.py", **outside).stdout == f"{site}/tracestore/__init__.py 50\n"
    assert "50 traces" in python(site / "bin/sort_dataset", "raw", "again", **outside).stdout
    python(site / "bin/tracestore", "report", "again", "-o", "page.html", **outside)
    assert (work / "page.html").stat().st_size and (site / "tracestore/py.typed").exists()


def test_every_package_that_users_install_has_a_lower_bound_to_test():
    bounds = dict(line.split("==") for line in python(ROOT / "tools/oldest.py").stdout.split())
    assert {"numpy", "fsspec", "pillow", "pypng", "sbi"} <= bounds.keys()
    assert "pytest" not in bounds and all(map(Version, bounds.values()))


def test_everything_that_the_dev_extra_needs_is_pinned_within_its_range():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pins = {}
    for pin in (Requirement(line) for line in lines if not line.startswith("#")):
        [exact] = pin.specifier
        assert exact.operator == "==" and not {"*", "+"} & set(exact.version), pin
        pins[pin.name] = exact.version

    needed = runpy.run_path(str(ROOT / "tools/pin.py"))["requirements"]()
    names = {canonicalize_name(each.name) for each in needed}
    assert {"numpy", "sbi", "keras", "flask", "setuptools"} <= names  # Direct or not.
    assert names - pins.keys() == set(), "add these to constraints.txt, or run `make pins`"
    assert [
        each for each in needed if pins[canonicalize_name(each.name)] not in each.specifier
    ] == []
