"""Files with valid checksums and hostile content are refused within little memory."""

import json
import struct
import sys

import numpy as np
import pytest
import torch
import zstandard
from torch.distributions import Normal

import tracestore as ts
from tests.format import forge
from tests.format.forge import RAW, REPEAT, ZSTD, bomb
from tests.format.reader import RAGGED
from tests.storage.harm import contents, copy, in_child, read
from tests.support import shelves
from tracestore.jobs.executors.engine import Engine
from tracestore.jobs.verify import verify
from tracestore.storage import checksummed_json
from tracestore.trace import limits

MEMORY = 200 << 20
ENDLESS = "WITH RECURSIVE c(x) AS (SELECT 1 UNION ALL SELECT x + 1 FROM c) SELECT x, x FROM c"


def model():
    ts.sample("z", Normal(0.0, 1.0))
    for name in "abc":
        ts.observe(name, None, torch.zeros(1000))
    ts.tag("label", "text")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    path = tmp_path_factory.mktemp("original")
    ts.save_dataset(model, path, 2, seed=0)
    return path


@pytest.fixture
def path(original, tmp_path):
    return copy(original, tmp_path)


def in_shelf(change):
    def apply(path):
        with forge.editing(shelves(path)[0]) as shelf:
            change(shelf)

    return apply


def sql(script):
    return lambda path: forge.execute(shelves(path)[0], script)


def section(*details):
    return in_shelf(lambda shelf: shelf.set_section(*details))


def frame(key, data):
    return in_shelf(lambda shelf: shelf.frames.update({key: data}))


def sites(old, new):
    return lambda path: forge.edit_sites(path, old, new)


def plans(**changes):
    return lambda path: forge.edit_plans(path, **changes)


def entry(at, value):
    def change(body):
        body["jobs"][0]["shelves"][0][at] = value

    return lambda path: forge.edit_records(path, change)


def index(at, value):
    def change(shelf):
        array = np.frombuffer(shelf.records["index"], np.uint64).copy()
        array[at] = value
        shelf.records["index"] = array.tobytes()

    return in_shelf(change)


def ragged(offsets, data):
    return RAW, RAGGED, struct.pack("<3I", *offsets) + data


def many_large_values(path):
    """Each of the three is within the limit for a trace, and takes 6 kB on disk."""
    gaps = struct.pack("<H", 0xFFFF) * 1024
    forge.edit_sites(path, "[1000]", f"[{0xFFFF * 1024}]")
    with forge.editing(shelves(path)[0]) as shelf:
        for column in (9, 11, 13):
            shelf.set_section(column, REPEAT, 4096, b"\1" * 4096)
            shelf.set_section(column + 1, REPEAT, 2048, gaps)


def text(line):
    return section(8, ZSTD, len(line) + 1, zstandard.compress((line + b"\n") * 2))


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


FORGERIES = {
    "a view": sql(f"DROP TABLE unnamed; CREATE VIEW unnamed (key, value) AS {ENDLESS}"),
    "a trigger": sql("CREATE TRIGGER t AFTER INSERT ON unnamed BEGIN SELECT 1; END"),
    "a generated column": sql("ALTER TABLE unnamed ADD more AS (zeroblob(900000000))"),
    "another application": sql("PRAGMA application_id = 1"),
    "text for a block": sql("UPDATE unnamed SET value = 'text' WHERE key = 'data/0'"),
    "a bomb in a section": section(4, ZSTD, 4, bomb(8 << 30)),
    "a bomb that understates": section(4, ZSTD, 4, bomb(8 << 30, declared=8)),
    "a bomb of no stated size": section(4, ZSTD, 4, b"\x28\xb5\x2f\xfd\0\x58" + bomb(8 << 30)[14:]),
    "a bomb in the index": frame("index", bomb(500 << 20)),
    "a bomb in the sites": frame("sites", bomb(500 << 20)),
    "a bomb in the order": frame("order", bomb(500 << 20)),
    "a bomb of JSON": text(b"[" + b"[]," * limits.JSON_ITEMS + b"0]"),
    "deep JSON": text(b"[" * 100_000 + b"]" * 100_000),
    "too many variables": section(3, REPEAT, 8 << 20, bytes(8 << 20)),
    "an unknown site": section(3, REPEAT, 4, struct.pack("<I", 99)),
    "a site used twice": section(3, REPEAT, 8, bytes(8)),
    "half a site": section(3, *ragged([0, 21, 40], struct.pack("<5I", *range(5)) * 2)),
    "offsets that go back": section(4, *ragged([0, 2**32 - 4, 8], bytes(8))),
    "gaps past the end": section(10, REPEAT, 2, b"\xff\xff"),
    "a trace past the limit": many_large_values,
    "a huge shape": sites("[1000]", "[1000000,1000000]"),
    "a large shape without data": sites("[1000]", "[40000000]"),
    "a negative shape": sites("[1000]", "[-1000]"),
    "too many dimensions": sites("[1000]", str([1] * 100)),
    "a long address": sites('"z"', json.dumps("z" * (limits.ADDRESS_LENGTH + 1))),
    "a deep form": sites('["json"]', '["list",' * 5000 + '["json"]' + "]" * 5000),
    "a deep setting": sites("null,[]]", f'null,[["n",["constant","{nested(500)}"]]]]'),
    "a distribution that is none": sites("null,[]]", '["json"],[]]'),
    "a huge count": entry(1, 2**32 - 1),
    "a huge count in the shelf too": in_shelf(lambda shelf: shelf.header.update(count=2**31)),
    "a huge block": index(0, 2**40),
    "a huge size of a block": index(3, 2**63),
    "a huge number of parts": plans(parts=10**15),
    "deep metadata": plans(metadata={"a": nested(600)}),
    "a path for a part": entry(0, "../../elsewhere"),
    "a path for a job": plans(id="../elsewhere/abc"),
    "a path to replace": plans(replaces=["../elsewhere"]),
}


@pytest.mark.parametrize("name", FORGERIES)
def test_a_forgery_is_refused(name, path):
    FORGERIES[name](path)

    def attempt():
        with pytest.raises(ts.CorruptDatasetError):
            [variable.value for trace in read(path) for variable in trace.variables]
        return verify(path, Engine())

    assert in_child(attempt, MEMORY).damaged


def test_a_job_cannot_replace_itself(path, cli):
    [shelf] = shelves(path)
    forge.edit_plans(path, replaces=[shelf.name[:16]])
    with pytest.raises(ts.CorruptDatasetError, match="malformed plan"):
        ts.OfflineDataset(path)
    assert cli("repair", path).status == 0 and len(read(path)) == 2


def test_an_unfinished_job_of_millions_of_parts_is_described_in_little_memory(path):
    forge.edit_plans(path, parts=10**7)
    for record in forge.summaries(path):
        record.unlink()
    with pytest.raises(ts.IncompleteDatasetError, match="numbers 1-9999999"):
        in_child(lambda: read(path), MEMORY)


def test_info_survives_a_forged_length(path, cli):
    section(0, REPEAT, 32, b"\xff" * 32)(path)
    assert in_child(lambda: cli("info", path, "--json").status, MEMORY) == 0
    assert shelves(path)[0].name in cli("verify", path).out


def test_a_bomb_in_a_record_that_readers_skip_is_found(path):
    for key in ("job", "fences"):
        forged = copy(path, path.parent, key)
        frame(key, bomb(500 << 20))(forged)
        [problem] = in_child(lambda f=forged: verify(f, Engine()), MEMORY).damaged.values()
        assert f"bad {key} record" in problem


@pytest.mark.parametrize("family", ["planted", "planted.Family", "planted:Family"])
def test_a_family_is_never_imported(family, path, tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("class Family: ...")
    monkeypatch.syspath_prepend(tmp_path)
    forge.edit_sites(path, '"Normal"', f'"{family}"')
    forge.edit_plans(path, options={"model": f"{family}()"})
    dataset = ts.OfflineDataset(path)
    assert dataset.addresses["z"].family == family
    with pytest.raises(ts.UnknownFamilyError, match="no codec"):
        _ = dataset[0].variable("z").distribution
    verify(path, Engine())
    assert "planted" not in sys.modules


def test_repair_follows_no_link_out_of_the_folder(path, tmp_path, cli):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (path / "set-aside").symlink_to(elsewhere)
    (path / "manifest.json").write_text("anything")
    assert "isn't a plain folder" in cli("repair", path).err
    assert not contents(elsewhere)


def test_control_characters_stay_text(tmp_path, cli):
    nasty = "\x1b]0;title\x07\x9b2J\r\n\u202e\ud800"
    with ts.TraceWriter(tmp_path, metadata={nasty: nasty}) as writer:
        writer.add(ts.Trace([ts.Variable(nasty, torch.tensor(1.0))]))
    assert list(ts.OfflineDataset(tmp_path).addresses) == [nasty]
    forge.edit_plans(tmp_path, kind=nasty, options={"model": nasty, "seed": nasty})
    plan = forge.body_of(next(tmp_path.glob("*.plan.json")).read_bytes())
    other = {**plan, "id": "f" * 16, "parts": 1}
    (tmp_path / f"{other['id']}.plan.json").write_bytes(checksummed_json.seal(other))
    info = ("info", "--allow-incomplete")
    for command in (info, (*info, "--json"), ("verify",), ("verify", "--json"), ("repair",)):
        done = cli(*command, tmp_path)
        assert "]0;title" in done.out
        assert all(line.isprintable() for line in (done.out + done.err).split("\n"))
