"""Patterns and walks find the same files at a path as at a URL, and never only some of them."""

import errno
import os

import fsspec
import pytest

import tracestore as ts
from tests.flaky_server import serving
from tracestore.interop.inputs import Input
from tracestore.storage.fs.patterns import expand

FILES = [".hidden/d.csv", "a/.e.csv", "a/deep/c.csv", "a/x.csv", "b/x.csv", "top.csv", "y[1].csv"]


@pytest.fixture(params=["path", "URL"])
def folder(request, tmp_path):
    root = str(tmp_path / "root") if request.param == "path" else f"memory://{tmp_path.name}"
    for name in FILES:
        with fsspec.open(f"{root}/{name}", "wb") as file:
            file.write(b"z\n1\n")
    yield Input(root)
    if request.param == "URL":
        fsspec.filesystem("memory").rm(root, recursive=True)


@pytest.mark.parametrize(
    "pattern, names",
    [
        ("*.csv", ["top.csv", "y[1].csv"]),
        ("*/x.csv", ["a/x.csv", "b/x.csv"]),
        ("?/*", ["a/x.csv", "b/x.csv"]),
        ("**/[cx].csv", ["a/deep/c.csv", "a/x.csv", "b/x.csv"]),
        ("a/**", ["a/deep/c.csv", "a/x.csv"]),
        ("*/deep/*", ["a/deep/c.csv"]),
        ("a/.*", ["a/.e.csv"]),
        ("y[1].csv", ["y[1].csv"]),
    ],
)
def test_patterns(folder, pattern, names):
    assert (folder / pattern).expand() == [folder / name for name in names]


def test_a_folder_is_listed_and_walked(folder):
    assert folder.files() == [folder / "top.csv", folder / "y[1].csv"]
    assert folder.walk() == FILES
    for other in (folder / "absent", folder / "top.csv"):
        assert other.files() == other.walk() == []
        with pytest.raises(ts.DatasetNotFoundError, match="no file matches"):
            (other / "*").expand()


@pytest.mark.parametrize("folder", ["path"], indirect=True)
@pytest.mark.parametrize("code", [errno.EACCES, errno.EIO])
def test_a_local_folder_that_cannot_be_listed_is_an_error(folder, monkeypatch, code):
    def scandir(path, real=os.scandir):
        if os.fspath(path).rstrip("/") == f"{folder}/b":
            raise OSError(code, os.strerror(code), path)
        return real(path)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", scandir)
        for find in (folder.walk, (folder / "*/*.csv").expand, (folder / "**/x.csv").expand):
            with pytest.raises(OSError, match="root/b"):
                find()


@pytest.mark.parametrize("folder", ["path"], indirect=True)
def test_links_are_followed_but_not_in_circles(folder):
    os.symlink(f"{folder}/a/deep", f"{folder}/b/link")
    os.symlink(folder.location, f"{folder}/b/up")
    assert folder.walk() == sorted([*FILES, "b/link/c.csv"])
    assert (folder / "**/c.csv").expand() == [folder / "a/deep/c.csv", folder / "b/link/c.csv"]


@pytest.mark.parametrize("folder", ["path"], indirect=True)
def test_a_broken_link_that_matches_is_not_left_out(folder):
    os.symlink("/unmounted/c", f"{folder}/c")
    assert expand(f"{folder}/?", folders=True) == [f"{folder}/{name}" for name in "abc"]
    with pytest.raises(FileNotFoundError, match="root/c"):
        (folder / "*/x.csv").expand()
    assert len((folder / "*.csv").expand()) == len((folder / "**/x.csv").expand()) == 2


@pytest.mark.parametrize("folder", ["path"], indirect=True)
def test_a_link_to_a_folder_above_is_followed_only_by_a_single_step(folder):
    os.symlink("..", f"{folder}/a/up")
    assert (folder / "a").walk() == sorted(f[2:] for f in FILES if f.startswith("a/"))
    assert folder / "a/up/b/x.csv" in (folder / "*/up/b/x.csv").expand()


def test_a_walk_over_http_is_not_taken_for_an_empty_folder(tmp_path):
    with serving(tmp_path) as server, pytest.raises(ValueError, match="HTTP can't list"):
        Input(f"{server.url}/runs").walk()
