"""Records when a job began, and with which code. Nothing here names a user, a host or a path."""

from __future__ import annotations

import functools
import platform
import subprocess
import sys
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path

from tracestore import __version__
from tracestore.storage.manifest.history import Record, job_record
from tracestore.storage.manifest.records import Plan

_GIT_SECONDS = 5


def new_record(plan: Plan) -> Record:
    """Returns the record of a job that begins now."""
    record = job_record(plan)
    return record | {
        "date": datetime.now(UTC).isoformat(timespec="milliseconds"),
        "commit": _commit(record.get("model") or record.get("function") or ""),
        "versions": _versions(),
    }


@functools.cache
def _versions() -> dict[str, str]:
    versions = {"tracestore": __version__, "python": platform.python_version()}
    for name in ("torch", "numpy"):  # Importing torch would take seconds, and a sort needs none.
        for package in metadata.distributions(name=name):
            versions.setdefault(name, package.version)
    return versions


def _commit(call: str) -> str | None:
    """Returns the commit of the file that defines a call such as `physics.decay(3)`, or else of the
    running script. A notebook has no file, and gets the commit of its folder."""
    name = call.partition("(")[0]
    while name and name not in sys.modules:
        name = name.rpartition(".")[0]
    is_users = name and name.partition(".")[0] != "tracestore"
    file = getattr(sys.modules.get(name if is_users else "__main__"), "__file__", None)
    try:
        if file is None:
            return _git_commit(Path.cwd(), ".")
        return _file_commit(path := Path(file).resolve(), path.stat().st_mtime_ns)
    except (OSError, subprocess.SubprocessError):  # Such as a machine without git.
        return None


@functools.cache
def _file_commit(path: Path, _modified: int) -> str | None:
    """Returns a file's commit. The result is cached by the time at which the file was modified,
    since a program may append thousands of jobs."""
    return _git_commit(path.parent, path.name)


def _git_commit(folder: Path, name: str) -> str | None:
    """Returns the commit of a folder's repository, or None unless git tracks `name` in it.

    The suffix "-dirty" marks changes that aren't committed.
    """

    def git(*words: str) -> list[str]:
        command = ["git", "--no-optional-locks", "--literal-pathspecs", *words]
        done = subprocess.run(command, cwd=folder, capture_output=True, timeout=_GIT_SECONDS)
        return done.stdout.decode(errors="replace").splitlines()

    if not git("ls-files", "--", name) or not (head := git("rev-parse", "-q", "--verify", "HEAD")):
        return None
    return head[0] + "-dirty" * bool(git("status", "--porcelain", "--untracked-files=no"))
