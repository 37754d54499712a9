"""The committed sample with totals and a sort's list of jobs."""

import json
import shutil

import pytest

from tests.format import forge, reader
from tests.format.make_sample import SAMPLE
from tests.format.make_totals import JOBS

TOTALS = SAMPLE.with_name("totals")


@pytest.mark.parametrize("from_shelves", [False, True])
def test_the_optional_keys_mean_what_they_meant(from_shelves, tmp_path, cli):
    path = shutil.copytree(TOTALS, tmp_path / "copy")
    if from_shelves:
        for record in path.glob("*.json"):
            record.unlink()
        assert cli("repair", path).status == 0
    summary = json.loads(cli("info", path, "--json").out)
    assert summary["nonfinite"] == {"y": 2}
    assert summary["effective_sample_size"] == pytest.approx((1 + 2 + 3) ** 2 / (1 + 4 + 9))
    [sort] = summary["jobs"]
    assert [job["metadata"] for job in sort["sources"]] == [metadata for metadata, _ in JOBS]
    assert cli("verify", path).status == 0


def test_a_reader_that_does_not_know_them_reads_the_traces():
    assert len(list(reader.read_dataset(TOTALS))) == 4


@pytest.mark.parametrize("totals", [None, [], {"nonfinite": {"y": "2"}}])
def test_a_manifest_without_totals_contradicts_nothing(totals, tmp_path, cli):
    """An earlier release drops them when it appends."""
    path = shutil.copytree(TOTALS, tmp_path / "copy")
    [done] = path.glob("*.done.json")
    record = done.read_bytes()
    forge.edit_records(path, lambda body: body["jobs"][0].update(totals=totals))
    assert json.loads(cli("info", path, "--json").out)["nonfinite"] is None
    done.write_bytes(record)
    assert cli("verify", path).status == 0
