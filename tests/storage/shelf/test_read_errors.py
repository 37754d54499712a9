"""A shelf that can't be read isn't damaged: nothing skips it, and nothing sets it aside."""

import errno
import os
import sqlite3

import pytest

import tracestore as ts
from tests.storage.harm import contents, copy
from tests.support import branching
from tracestore.storage.shelf import failures

MALFORMED = sqlite3.DatabaseError("database disk image is malformed")  # SQLite's word for EIO too.


def fail_reads(monkeypatch, errors):
    """Makes the queries for a block of the second shelf raise some errors, one each."""

    class Cursor(sqlite3.Cursor):
        def execute(self, statement, parameters=()):
            if "keys/0" in parameters and errors:
                raise errors.pop()
            return super().execute(statement, parameters)

    class Connection(sqlite3.Connection):
        def cursor(self):
            return super().cursor(Cursor)

    def connect(name, real=sqlite3.connect, **options):
        factory = Connection if "00001.sqlite" in name else sqlite3.Connection
        return real(name, factory=factory, **options)

    monkeypatch.setattr(sqlite3, "connect", connect)


def assert_unreadable_and_left_alone(path, cli, cause):
    before = contents(path)
    with pytest.raises(OSError, match=cause):
        ts.OfflineDataset(path, on_damage="warn").__getitems__(list(range(400)))
    with pytest.raises(OSError, match=cause):
        list(ts.TraceStream(path, 50, on_damage="warn"))
    for command in (["verify", path], ["repair", path], ["sort", path, path.with_name("out")]):
        result = cli(*command)
        assert result.status == 1 and cause in result.err
        assert "damaged" not in result.out + result.err
    assert contents(path) == before and not (path / "set-aside").exists()


def test_a_path_that_is_too_long_for_sqlite(raw_path, tmp_path, cli):
    deep = tmp_path.joinpath(*["d" * 100] * 6)
    path = copy(raw_path, deep)
    assert_unreadable_and_left_alone(path, cli, "move it to a shorter path")
    with pytest.raises(OSError, match="move it to a shorter path"):
        ts.save_dataset(branching, deep / "new", 3, seed=0)


@pytest.mark.parametrize(
    "error",
    [
        sqlite3.OperationalError("disk I/O error"),
        sqlite3.OperationalError("database is locked"),
        sqlite3.DataError("string or blob too big"),
    ],
    ids=str,
)
def test_an_error_of_sqlite_that_says_nothing_about_the_bytes(
    raw_path, tmp_path, cli, monkeypatch, error
):
    path = copy(raw_path, tmp_path)
    fail_reads(monkeypatch, [error] * 10_000)
    assert_unreadable_and_left_alone(path, cli, str(error))


def test_a_failing_disk_that_sqlite_calls_malformed(raw_path, tmp_path, cli, monkeypatch):
    def failing(file, mode):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    path = copy(raw_path, tmp_path)
    fail_reads(monkeypatch, [MALFORMED] * 10_000)
    monkeypatch.setattr(failures, "open", failing, raising=False)
    assert_unreadable_and_left_alone(path, cli, "Input/output error")


@pytest.mark.parametrize("error", [MALFORMED, sqlite3.OperationalError("disk I/O error")], ids=str)
def test_a_read_that_fails_once_is_made_again(raw_path, monkeypatch, error):
    fail_reads(monkeypatch, errors := [error])
    batch = ts.OfflineDataset(raw_path, on_damage="warn").__getitems__(list(range(400)))
    assert (len(batch), batch.skipped, errors) == (400, 0, [])
