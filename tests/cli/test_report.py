import base64
import hashlib
import json
import re
import resource
import shutil
from collections import Counter
from html.parser import HTMLParser

import numpy as np
import pytest
import torch

import tracestore as ts
from tests.support import imaging, num_choices, python, shelves
from tracestore.cli.report import census, forecast, inspection
from tracestore.storage.shelf.reader import Shelf


class Page(HTMLParser):
    """The elements of a report, its visible text, its table rows and its addresses."""

    def __init__(self, source):
        super().__init__()
        self.source, self.elements, self.pieces, self.rows, self.code = source, [], [], [], []
        self.feed(source)
        self.text = " ".join(self.pieces)
        self.table = table = json.loads(self.code[1])
        self.addresses = {
            "".join(table["texts"][piece] for piece in pieces): (
                *(table["texts"][text] for text in about),
                count,
                values,
            )
            for pieces, *about, count, values in (table["rows"] if table else ())
        }

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))
        if tag == "tr":
            self.rows.append([])

    def handle_data(self, data):
        if self.cdata_elem in ("script", "style"):
            self.code.append(data)
        elif data.strip():
            self.pieces.append(data)
            if self.elements[-1][0] in ("td", "code") and self.rows:
                self.rows[-1].append(data)

    def row(self, label):
        return next(row[1:] for row in self.rows if row[:1] == [label])


@pytest.fixture
def report(cli, tmp_path):
    def run(path, *flags):
        done = cli("report", path, "-o", tmp_path / "report.html", *flags)
        assert done.status == 0 and "report.html" in done.out, done.err
        return Page((tmp_path / "report.html").read_text(encoding="utf-8"))

    return run


@pytest.fixture(scope="module")
def long_tail(tmp_path_factory):
    """6,000 traces of 300 structures, most of them rare: unsorted and sorted, 12 shelves each."""
    path = tmp_path_factory.mktemp("tail")
    ranks = np.random.default_rng(0).choice(
        300, 6000, p=(p := 1 / np.arange(1, 301) ** 1.3) / p.sum()
    )
    choices = [ts.Variable(f"choice {n}", torch.tensor(1.0)) for n in range(320)]
    with ts.TraceWriter(path / "raw", num_traces_per_file=500) as writer:
        for rank in ranks.tolist():
            writer.add(ts.Trace(choices[rank : rank + 1 + rank % 7]))
    ts.sort_dataset(path / "raw", path / "sorted", num_traces_per_file=500)
    return path


def batches_as_dealt(path, batch_size, mix, world_size):
    dataset, sub_batches, loads = ts.OfflineDataset(path), [], []
    for rank in range(world_size):
        options = {"rank": rank, "world_size": world_size, "mix": mix, "seed": 1}
        sampler = ts.DistributedTraceBatchSampler(dataset, batch_size, **options)
        batches = [dataset.__getitems__(indices) for _ in range(4) for indices in sampler]
        sub_batches += [len(batch.sub_batches) for batch in batches]
        loads.append([num_choices(batch) for batch in batches])
    return np.mean(sub_batches), np.max(loads, axis=0).sum() / np.mean(loads, axis=0).sum() - 1


def test_a_small_dataset_is_described_exactly(report, raw_path):
    page, traces = report(raw_path), list(ts.OfflineDataset(raw_path))
    assert "400 traces not sorted" in page.text and "4 shelves" in page.text
    assert "3 structures" in page.text and "energy 13" in page.text
    assert page.text.count("all traces") == 4 and not re.search(r"from [\d,]+ traces", page.text)
    for length, count in Counter(trace.length_controlled for trace in traces).items():
        shown = re.search(rf"length {length}: ([\d.]+)%", page.text)[1]
        assert float(shown) == pytest.approx(count / 4, abs=0.06)
    for digest, count in Counter(trace.structure_hash for trace in traces).items():
        assert float(page.row(digest)[1][:-1]) == pytest.approx(count / 4, abs=0.06)

    assert list(page.addresses) == ["k", "total", "y", "z", "z#2", "z#3"]
    ks = np.bincount([int(trace["k"]) for trace in traces])
    *about, (least, _, greatest, bars, odd) = page.addresses["k"]
    assert (*about, least, greatest, odd) == (
        "controlled",
        "Categorical",
        "int64",
        "",
        400,
        "0",
        "2",
        0,
    )
    assert [int(bar, 36) for bar in bars] == np.ceil(35 * ks / ks.max()).tolist()
    thirds = sorted(float(trace["z#3"]) for trace in traces if "z#3" in trace)
    *about, values = page.addresses["z#3"]
    assert about == ["controlled", "Normal", "float32", "z", ks[2]]
    expected = [thirds[0], thirds[len(thirds) // 2], thirds[-1]]
    assert [float(figure) for figure in values[:3]] == pytest.approx(expected, rel=0.01)


def test_bytes_go_to_their_fields_and_add_up(report, tmp_path):
    ts.save_dataset(imaging, tmp_path / "data", 60, seed=0)
    page = report(tmp_path / "data")
    fields = {row[0]: float(row[1].replace(",", "")) for row in page.rows if len(row) == 4}
    assert 2000 < fields["observation noise"] <= 2400 and fields["observation image"] < 40
    size = sum(path.stat().st_size for path in shelves(tmp_path / "data"))
    assert sum(fields.values()) == pytest.approx(size / 60, abs=1)
    assert page.addresses["label"] == ("tag", "", "JSON", "", 60, None)
    assert page.addresses["spots"][2] == "float32[1] | float32[2] | float32[3] | …"
    assert page.addresses["image"][-1][1] == "0"


@pytest.mark.parametrize("mix, world_size", [(1, 1), (4, 6), (32, 2), (None, 1), (None, 6)])
def test_the_forecast_is_what_the_sampler_deals(report, long_tail, mix, world_size):
    flags = ["--world-size", world_size, *(["--mix", mix] if mix else [])]
    page = report(long_tail / "sorted", "--batch-size", 32, *flags)
    sub_batches, imbalance = batches_as_dealt(long_tail / "sorted", 32, mix, world_size)
    assert f"an epoch has {-(-6000 // (32 * world_size))} steps" in page.text
    shown = page.row(str(mix or "default"))
    assert float(shown[0]) == pytest.approx(sub_batches, rel=0.1)
    assert float(shown[1][:-1]) / 100 == pytest.approx(
        imbalance, rel=0.3, abs=0.002 if mix else 0.02
    )


@pytest.mark.parametrize("name", ["raw", "sorted"])
def test_a_sample_estimates_the_whole_and_says_so(report, long_tail, monkeypatch, name):
    exact = report(long_tail / name)
    monkeypatch.setattr(census, "_MOST_TRACES", 1000)
    monkeypatch.setattr(census, "_SAMPLE", 1000)
    monkeypatch.setattr(inspection, "_MOST_TRACES", 300)
    monkeypatch.setattr(forecast, "_LONGEST_LINE", 3000)
    page = report(long_tail / name)
    assert page.text.count("estimated from 1,000 traces") == 2 and "all traces" not in page.text
    assert page.text.count("estimated from 300 traces") == 2
    assert list(page.addresses) == list(exact.addresses)

    def both(pattern):
        return [float(re.search(pattern, each.text)[1]) for each in (page, exact)]

    estimate, truth = both(r"([\d.]+) mean length")
    assert estimate == pytest.approx(truth, rel=0.08)
    structures, true_structures = both(r"(\d+) structures largest")
    estimate, truth = both(r"about ([\d.]+) sub-batches")
    if name == "sorted":
        assert structures == pytest.approx(true_structures, rel=0.3)
        assert estimate == pytest.approx(truth, rel=0.2)
    else:
        assert structures < true_structures and f"≥ {structures:.0f} structures" in page.text
        assert truth <= estimate < 2 * truth and "at most about" in page.text


def test_of_many_shelves_only_some_are_read(report, long_tail, monkeypatch):
    for module in (census, inspection):
        monkeypatch.setattr(module, "_MOST_SHELVES", 3)
    monkeypatch.setattr(census, "_SAMPLE", 600)
    read, block = set(), Shelf.block

    def noting(shelf, *arguments):
        read.add(shelf.entry.part)
        return block(shelf, *arguments)

    monkeypatch.setattr(Shelf, "block", noting)
    page = report(long_tail / "raw")
    assert len(read) == 3 and "6,000 traces" in page.text
    assert page.addresses["choice 0"][4] / page.table["seen"] == pytest.approx(0.3, abs=0.05)


def test_hostile_text_stays_text_and_nothing_is_fetched(report, raw_path, tmp_path):
    hostile = [
        "</script><script>alert(1)</script>",
        "<!--<script>",
        '"><img src=x onerror=alert(1)>',
        "$body ${script} &amp; \\u003c é 😀",
    ]
    path = tmp_path / "<b>data"
    with ts.TraceWriter(path, metadata={text: text for text in hostile}) as writer:
        variables = [ts.Variable(text, torch.ones(600), kind="observed") for text in hostile]
        writer.add(ts.Trace([*variables, ts.Variable("a\u202e\ud800\n", torch.ones(1))]))
    page, plain = report(path), report(raw_path)
    assert set(page.addresses) == {*hostile, "a\\u202e\\ud800\\n"}
    assert all(text in page.pieces and f"observation {text}" in page.pieces for text in hostile)
    assert "<b>data" in page.pieces
    for pick in (lambda tag, _: {tag}, lambda _, attributes: set(attributes)):
        used, usual = (set().union(*(pick(*e) for e in each.elements)) for each in (page, plain))
        assert used <= usual and not used & {"src", "href", "img", "link", "onerror"}

    style, _, script = page.code
    [policy] = [a["content"] for _, a in page.elements if "http-equiv" in a]
    digests = (
        base64.b64encode(hashlib.sha256(c.encode()).digest()).decode() for c in (style, script)
    )
    assert policy == "default-src 'none'; style-src 'sha256-{}'; script-src 'sha256-{}'".format(
        *digests
    )
    ids = {attributes.get("id") for _, attributes in page.elements}
    assert set(re.findall(r'byId\("(\w+)"\)', script)) <= ids and "innerHTML" not in script


def test_long_addresses_share_their_frames_and_the_page_stays_small(report, tmp_path):
    stack = "".join(f"Simulator::step_{n}(double&, int)+0x{n:x}; " for n in range(25))
    addresses = [f"[{stack}draw+0x{n:x}]" for n in range(2400)]
    with ts.TraceWriter(tmp_path / "data") as writer:
        for start in range(24):
            writer.add(ts.Trace(ts.Variable(a, torch.tensor(0.5)) for a in addresses[start::24]))
    page = report(tmp_path / "data")
    assert set(page.addresses) == set(addresses)
    assert len(page.source) < sum(map(len, addresses)) / 5 and len(page.elements) < 400


def test_awkward_values_get_their_summaries(report, tmp_path):
    outlier = torch.cat([torch.linspace(0, 1, 399), torch.tensor([1e9])])
    values = {
        "extreme": torch.tensor([-1.7e308, 0.5, 1.7e308, 1.7e308], dtype=torch.float64).repeat(100),
        "gaps": torch.tensor([torch.nan, torch.inf, 0.5, 0.5]).repeat(100),
        "nan": torch.full((400,), torch.nan),
        "half": torch.full((400,), 1.5, dtype=torch.bfloat16),
        "complex": torch.full((400,), 3 + 4j),
        "flag": torch.arange(400) > 0,
        "nothing": torch.zeros(400, 0),
        "outlier": outlier,
    }
    with ts.TraceWriter(tmp_path / "data") as writer:
        writer.add_arrays(observed=values)
    with np.errstate(all="raise", under="ignore"):
        found = {name: row[-1] for name, row in report(tmp_path / "data").addresses.items()}
    assert "0" not in found.pop("outlier")[3]
    assert found == {
        "extreme": ["-1.7e+308", "1.7e+308", "1.7e+308", f"i{'0' * 11}i{'0' * 10}z", 0],
        "gaps": ["0.5", "0.5", "0.5", "z", 200],
        "nan": [None, None, None, "", 400],
        "half": ["1.5", "1.5", "1.5", "z", 0],
        "complex": ["5", "5", "5", "z", 0],
        "flag": ["0", "1", "1", "1z", 0],
        "nothing": None,
    }


def test_what_is_missing_is_an_error_or_on_request_a_warning(report, cli, raw_path, tmp_path):
    path = shutil.copytree(raw_path, tmp_path / "data")
    first, *others = shelves(path)
    first.unlink()
    done = cli("report", path, "-o", tmp_path / "report.html")
    assert done.status == 1 and first.name in done.err and not (tmp_path / "report.html").exists()
    page = report(path, "--allow-incomplete")
    assert first.name in page.text and "300 traces" in page.text
    for other in others:
        other.unlink()
    page = report(path, "--allow-incomplete")
    assert " 0 traces" in page.text and not page.addresses


@pytest.mark.parametrize(
    "flags, message",
    [
        (["--batch-size", 0], "--batch-size"),
        (["--world-size", 401], "can't give 401 ranks"),
        (["-o", "absent/report.html"], "no folder absent"),
        (["-o", "manifest.json"], "named like a dataset's own file"),
        (["-o", "."], "is a directory"),
    ],
)
def test_bad_flags_write_nothing(cli, raw_path, tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    done = cli("report", raw_path, "-o", "report.html", *flags)
    assert done.status and message in done.err and not list(tmp_path.iterdir())


def test_the_page_is_the_same_in_a_process_without_torch(report, sorted_path, tmp_path):
    code = (
        "import sys; from tracestore.cli.main import run; "
        "sys.exit(run(sys.argv[1:]) or 'torch' in sys.modules)"
    )
    python("-c", code, "report", sorted_path, "-o", tmp_path / "other.html")
    assert (tmp_path / "other.html").read_text(encoding="utf-8") == report(sorted_path).source


def test_a_report_is_written_whole_or_not_at_all(raw_path, tmp_path, cli):
    page, link = tmp_path / "a.html", tmp_path / "latest.html"
    page.write_text("the earlier report")
    link.symlink_to(page)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4000, limits[1]))  # As a full disk would.
    try:
        done = cli("report", raw_path, "-o", link)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert done.status and "a.html" in done.err
    assert page.read_text() == "the earlier report" and {*tmp_path.iterdir()} == {page, link}
    assert cli("report", raw_path, "-o", link).status == 0
    assert link.is_symlink() and "</html>" in page.read_text()
