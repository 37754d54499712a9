"""What a later release wrote is refused with a message to upgrade, and never set aside."""

import json

import pytest

import tracestore as ts
from tests.format import forge
from tests.format.make_sample import SAMPLE
from tests.storage.harm import contents, copy, read
from tests.support import shelves


def later_records(path):
    for record in path.glob("*.json"):
        record.write_text(json.dumps({"format": 2, "checksum": "of another kind", "body": []}))


def later_shelves_without_records(path):
    for shelf in shelves(path):
        forge.execute(shelf, "PRAGMA user_version = 2")
    for record in path.glob("*.json"):
        record.unlink()


def later_encoding(path):
    with forge.editing(shelves(path)[0]) as shelf:
        shelf.set_section(4, 3, 4, b"")


LATER = {
    "format version 2": later_records,
    "the encoding 3": later_encoding,
    "the dtype 'float8'": lambda path: forge.edit_sites(path, '"float32"', '"float8"'),
    "the form 'quantized'": lambda path: forge.edit_sites(path, '"tensor"', '"quantized"'),
    "the kind of variable 'guess'": lambda path: forge.edit_sites(path, '"tag"', '"guess"'),
}


@pytest.mark.parametrize("what", LATER)
def test_the_unknown_is_refused(what, tmp_path, cli):
    path = copy(SAMPLE / "sorted", tmp_path)
    LATER[what](path)
    before = contents(path)
    for on_damage in ("raise", "warn"):
        with pytest.raises(ts.FormatVersionError, match=f"{what}.*upgrade tracestore"):
            read(path, on_damage=on_damage)
    for command in ("verify", "repair"):
        done = cli(command, path)
        assert done.status == 1 and "upgrade tracestore" in done.err
    assert contents(path) == before


def test_repair_leaves_later_shelves_alone(tmp_path, cli):
    path = copy(SAMPLE / "sorted", tmp_path)
    later_shelves_without_records(path)
    assert "upgrade tracestore" in cli("repair", path).err
    assert len(shelves(path)) == 2


def test_a_flipped_version_is_refused_and_can_be_mended(tmp_path, cli):
    path = copy(SAMPLE / "sorted", tmp_path)
    manifest = path / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"format":1', '"format":3'))
    with pytest.raises(ts.FormatVersionError, match="manifest.json.*version 3.*upgrade.*repair"):
        ts.OfflineDataset(path)
    assert cli("repair", path).status == 0
    assert contents(path) == contents(SAMPLE / "sorted")

    shelf = shelves(path)[0]
    forge.execute(shelf, "PRAGMA user_version = 2")
    with pytest.raises(ts.FormatVersionError, match=f"{shelf.name}.*upgrade"):
        read(path)
    assert list(json.loads(cli("verify", path, "--json").out)["damaged"]) == [shelf.name]


def test_an_unknown_type_in_a_json_value(tmp_path):
    with ts.TraceWriter(tmp_path) as writer:
        writer.add(ts.Trace([ts.Variable("note", "text", kind="tag")]))
    with forge.editing(shelves(tmp_path)[0]) as shelf:
        shelf.set_section(8, forge.RAW, 11, b'{"set":[]}\n')
    with pytest.raises(ts.FormatVersionError, match="the type 'set'.*upgrade"):
        ts.OfflineDataset(tmp_path)[0]["note"]


def test_unknown_keys_and_records_are_ignored(tmp_path, cli):
    path = copy(SAMPLE / "sorted", tmp_path)
    forge.edit_plans(path, author="someone")
    with forge.editing(shelves(path)[0]) as shelf:
        shelf.records["statistics"] = b"of a later release"
    assert read(path) == read(SAMPLE / "sorted")
    assert cli("verify", path).status == 0
