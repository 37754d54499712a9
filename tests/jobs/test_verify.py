import json
import shutil

import numpy as np
import pytest

import tracestore as ts
from tests.format import forge
from tests.format.make_sample import SAMPLE
from tests.format.reader import read_table
from tests.storage.harm import copy, flip, flip_record
from tests.support import shelves


def findings(cli, path, *options):
    done = cli("verify", path, "--json", *options)
    found = json.loads(done.out)
    assert done.status == (0 if found["ok"] else 1)
    return found


def test_a_sound_dataset(sorted_path, cli):
    done = cli("verify", sorted_path)
    assert (done.status, done.out) == (0, "ok: found 400 traces in 4 shelves sound\n")


def test_every_record_of_a_shelf_is_checked(tmp_path, cli):
    source = max(shelves(SAMPLE / "unsorted"), key=lambda shelf: len(read_table(shelf)))
    for number, key in enumerate(read_table(source)):
        path = copy(SAMPLE / "unsorted", tmp_path, str(number))
        flip_record(path / source.name, key)
        assert list(findings(cli, path)["damaged"]) == [source.name], key


@pytest.mark.parametrize("workers", [1, 2])
def test_all_damage_is_listed(workers, raw_path, tmp_path, cli):
    path = copy(raw_path, tmp_path)
    first, second, third, _ = shelves(path)
    flip_record(first)
    second.unlink()
    third.write_bytes(third.read_bytes()[:-1])
    flip(plan := next(path.glob("*.plan.json")), 100)
    foreign = shelves(SAMPLE / "sorted")[0]
    shutil.copy(foreign, path)
    found = findings(cli, path, "--workers", workers)
    assert found["damaged"].keys() == {each.name for each in (first, second, third, plan, foreign)}
    assert all(name in why for name, why in found["damaged"].items())
    assert (found["traces"], found["shelves"]) == (100, 1)
    assert cli("verify", path).out.count(f"damaged: {path}") == 5


def test_an_unfinished_job_is_listed_and_its_shelves_are_checked(raw_path, tmp_path, cli):
    path = copy(raw_path, tmp_path)
    first, *lost, _ = shelves(path)
    for file in (*forge.summaries(path), *lost):
        file.unlink()
    flip_record(first)
    found = findings(cli, path)
    assert "2 of 4 shelves are missing (numbers 1-2)" in found["unfinished"][first.name[:16]]
    assert list(found["damaged"]) == [first.name] and found["traces"] == 100


def test_a_lost_manifest_is_only_a_warning(raw_path, tmp_path, cli, caplog):
    path = copy(raw_path, tmp_path)
    (path / "manifest.json").unlink()
    assert findings(cli, path)["ok"] and "manifest.json is missing" in caplog.text


def test_rows_out_of_order(sorted_path, tmp_path, cli):
    path = copy(sorted_path, tmp_path)
    identities = ts.OfflineDataset(path).__getitems__([*range(100)])._decoder.rows.data(1)
    backwards = np.frombuffer(identities, "V24")[::-1].tobytes()
    with forge.editing(shelves(path)[0]) as shelf:
        shelf.set_section(1, forge.RAW, 24, backwards)
    [why] = findings(cli, path)["damaged"].values()
    assert f"{shelves(path)[0].name}: block 0 is out of order" in why


def test_an_address_that_the_records_lack(raw_path, tmp_path, cli):
    path = copy(raw_path, tmp_path)
    forge.edit_records(path, lambda body: body["sites"].pop())
    assert all("its job's record lacks" in why for why in findings(cli, path)["damaged"].values())
    assert not findings(cli, path)["ok"]


def test_a_folder_without_a_dataset(tmp_path, cli):
    for command in ("verify", "repair"):
        done = cli(command, tmp_path)
        assert done.status == 1 and "no dataset" in done.err
    assert not list(tmp_path.iterdir())
