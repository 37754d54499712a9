"""The committed sample of version 1, which every release must read."""

import ast
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import xxhash
from sqlitedict import SqliteDict
from torch.distributions import Categorical, Normal

import tracestore as ts
from tests.format import forge, reader
from tests.format.make_sample import SAMPLE, abridge, describe, handmade
from tests.support import ROOT, shelves
from tracestore.trace import forms, limits
from tracestore.trace.site import KINDS

WRITTEN = [json.loads(line) for line in (SAMPLE / "expected.jsonl").read_text().splitlines()]
EXPECTED = {
    "unsorted": WRITTEN,
    "sorted": [WRITTEN[n] for n in json.loads((SAMPLE / "sorted_order.json").read_text())],
}
SPECIFICATION = (ROOT / "docs" / "format.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", EXPECTED)
def test_tracestore_reads_the_sample(name, cli):
    dataset = ts.OfflineDataset(SAMPLE / name)
    assert [abridge(describe(trace)) for trace in dataset] == EXPECTED[name]
    assert dataset.metadata == {"unit": "µm", "cut": 1e-05}
    assert dataset.is_sorted == (name == "sorted")
    assert cli("verify", SAMPLE / name).status == 0


def test_the_sample_means_what_it_meant():
    dataset = ts.OfflineDataset(SAMPLE / "unsorted")
    for trace in list(dataset)[:12]:
        assert trace.variable("k").distribution.probs.tolist() == pytest.approx([0.5, 0.3, 0.2])
        y = trace.variable("y")
        assert y.distribution.log_prob(y.value) == pytest.approx(y.log_prob.item(), abs=1e-5)
        assert trace["image"][trace["k"], 3] == trace.result == y.distribution.loc
    assert [v.value.tolist() for v in dataset[12].variables[1:]] == [[1, 0, 3]] * 14
    odd = dataset[13]
    assert odd["nested"].pop("t").tolist() == [0, 1]
    assert odd["nested"][1, 2] == b"\x00\xff" and odd["nested"]["a"] == [1, 2.5, None, True]
    assert odd["number"] == 7 and np.isnan(odd["array"][0, 1])
    assert odd.variable("none").notes == {"scale": 0.5, "plate": ["data", 3]}
    shifted = odd.variable("größe/😀").distribution
    assert shifted.log_prob(torch.tensor([3.0, 3.0])).item() == pytest.approx(-3.22417, abs=1e-4)


@pytest.mark.parametrize("name", EXPECTED)
def test_a_reader_written_from_the_specification_reads_the_sample(name):
    assert list(map(abridge, reader.read_dataset(SAMPLE / name))) == EXPECTED[name]


def test_that_reader_stands_alone():
    tree = ast.parse(Path(reader.__file__).read_text())
    imports = [n for n in ast.walk(tree) if isinstance(n, ast.Import | ast.ImportFrom)]
    names = {alias.name for node in imports for alias in node.names}
    assert names == {"json", "math", "sqlite3", "struct", "numpy", "xxhash", "zstandard"}


@pytest.mark.filterwarnings("ignore:.*Homemade")
def test_what_is_written_today_follows_the_specification(tmp_path, sorted_path):
    with ts.TraceWriter(tmp_path) as writer:
        for trace in handmade():
            writer.add(trace)
        writer.add_arrays({"n": np.arange(900)}, {"image": np.eye(900, dtype=np.float32)})
    for path in (tmp_path, sorted_path):
        read, dataset = list(reader.read_dataset(path)), ts.OfflineDataset(path)
        assert len(read) == len(dataset)
        for index in (*range(8), *range(8, len(read), 23)):
            assert read[index] == describe(dataset[index])


def test_the_sample_has_every_part_of_the_format():
    used, encodings, strides, records = set(), set(), set(), set()
    for path in shelves(SAMPLE / "unsorted"):
        shelf = forge.Forgery(path)
        records |= {*shelf.records, *shelf.blocks}
        for key in shelf.blocks:
            first = 0 if key.startswith("keys") else 2
            for column, (encoding, stride, data) in enumerate(shelf.sections(key), first):
                used |= {column} if data else set()
                encodings.add(encoding)
                strides.add(stride)
    assert used >= set(range(12)) and encodings == {0, 1, 2} and reader.RAGGED in strides
    assert records >= {"order", "data/1"}
    text = (SAMPLE / "unsorted" / "manifest.json").read_text()
    words = (*forms.ARRAYS, "json", "constant", "list", "family", "opaque")
    assert all(f'\\"{word}\\"' in text for word in (*words, *forms.CARRIERS, *KINDS))


def test_the_test_vectors():
    k = ts.Variable("k", torch.tensor(1), Categorical(torch.ones(3)))
    z = ts.Variable("z", torch.tensor(0.5), Normal(0.0, 1.0))
    bare = ts.Variable("é#2", torch.zeros(2, 3, dtype=torch.float64))
    vectors = re.findall(r"```\n((?:\[.*\n)*)=> ([0-9a-f]{32})\n```", SPECIFICATION)
    for (text, expected), variables in zip(vectors, ([], [z], [k, z], [bare]), strict=True):
        assert xxhash.xxh3_128_hexdigest(text.encode()) == expected
        assert ts.Trace(variables).structure_hash == expected
    [example] = re.findall(r'^\{"format":1.*', SPECIFICATION, re.MULTILINE)
    assert reader.unseal(example) == {"b": 1e-05, "a": ["é", 2.0]}


def test_every_limit_is_documented():
    page = (ROOT / "docs" / "integrity.md").read_text(encoding="utf-8")
    for name in filter(str.isupper, vars(limits)):
        value = getattr(limits, name)
        assert f"| {value:,}" in page or f"| {value >> 20} MiB" in page, name


def test_a_shelf_opens_in_sqlitedict(tmp_path):
    path = Path(shutil.copy(shelves(SAMPLE / "sorted")[0], tmp_path))
    with SqliteDict(str(path), flag="r", decode=bytes) as shelf:
        assert dict(shelf) == reader.read_table(path)
        assert json.loads(shelf["header"])["body"]["count"] == 11
