"""A list in a .pt file has a row for each trace, or else a few arrays that lie side by side."""

import pytest
import torch

import tracestore as ts
from tests.interop.arrays.test_nothing_lost import column
from tracestore.interop.arrays import importer

THETA, X = torch.arange(60.0).reshape(30, 2), torch.arange(360.0).reshape(30, 3, 4)
WAYS = {
    "lists": lambda theta, x: {"theta": list(theta), "x": list(x)},
    "tuples": lambda theta, x: {"theta": theta.unbind(), "x": x.unbind()},
    "one list": lambda theta, x: {"theta": theta, "x": list(x)},
    "numbers": lambda theta, x: {"theta": theta.tolist(), "x": x.tolist()},
    "dicts": lambda theta, x: [{"theta": a, "x": b} for a, b in zip(theta, x)],
    "pairs": lambda theta, x: list(zip(theta, x)),
    "a pair of lists": lambda theta, x: (list(theta), list(x)),
}


def imported(folder, saved, **options):
    torch.save(saved, folder / "a.pt")
    return ts.import_dataset(folder / "a.pt", folder / "out", **options)


@pytest.mark.parametrize("count", [1, 2, 5, 30])
@pytest.mark.parametrize("way", WAYS)
def test_a_list_of_rows(tmp_path, monkeypatch, way, count):
    monkeypatch.setattr(importer, "_PIECE_ROWS", 7)
    rename = {"0": "theta", "1": "x"} if "pair" in way else {}
    saved = WAYS[way](THETA[:count], X[:count])
    dataset = imported(tmp_path, saved, rename=rename, latents="theta")
    assert column(dataset, "theta") == THETA[:count].tolist()
    assert column(dataset, "x") == X[:count].tolist()


@pytest.mark.parametrize("way", WAYS)
def test_a_short_list_needs_no_option(tmp_path, way):
    assert len(imported(tmp_path, WAYS[way](THETA[:5], X[:5]))) == 5


def test_rows_with_numbers_and_text(tmp_path):
    rows = [
        {
            "z": torch.tensor(n).bfloat16(),
            "run": {"seed": n, "loss": n and n / 4, "ok": n > 0},
            "by": f"é{n}",
        }
        for n in range(3)
    ]
    trace = imported(tmp_path, {"runs": rows})[2]
    assert trace["runs/z"].dtype is torch.bfloat16 and trace["runs/by"] == "é2"
    assert (trace["runs/run/seed"].item(), trace["runs/run/ok"].item()) == (2, True)
    assert trace["runs/run/loss"] == 0.5


@pytest.mark.parametrize("way", ["pairs", "a pair of lists"])
@pytest.mark.parametrize("count", [5, 30])
def test_pairs_of_one_shape_are_not_transposed(tmp_path, way, count):
    dataset = imported(tmp_path, WAYS[way](THETA[:count], -THETA[:count]), latents="0")
    assert column(dataset, "1") == (-THETA[:count]).tolist()


def test_a_list_alone(tmp_path):
    torch.save(list(THETA), tmp_path / "theta.pt"), torch.save(list(X), tmp_path / "x.pt")
    assert column(ts.import_dataset(tmp_path / "*.pt", tmp_path / "both"), "x") == X.tolist()
    assert column(imported(tmp_path, {"z": list(THETA[:5])}), "z") == THETA[:5].tolist()


def test_a_few_long_tensors_are_rows_or_arrays_as_the_options_say(tmp_path):
    with pytest.raises(ts.NotStackableError, match="may be rows.*--select"):
        imported(tmp_path, list(X[:, :, 0].T))
    assert len(imported(tmp_path, list(X[:, :, 0].T), latents="0")) == 30
    assert len(ts.import_dataset(tmp_path / "a.pt", tmp_path / "rows", select="a")) == 3


@pytest.mark.parametrize("way", ["lists", "dicts", "pairs"])
@pytest.mark.parametrize("size", [3, 6])
def test_batches_are_not_taken_for_rows(tmp_path, way, size):
    with pytest.raises(ts.NotStackableError, match="batch"):
        imported(tmp_path, WAYS[way](THETA.split(size), X.split(size)))


@pytest.mark.parametrize(
    ("last", "message"),
    [({"x": X[0, :2]}, "item 20 is float32.2, 4."), ({"x": None}, "item 20"), ({}, "item 20")],
)
def test_rows_that_differ_are_refused(tmp_path, last, message):
    rows = [{"theta": THETA[n], "x": X[n]} for n in range(20)] + [{"theta": THETA[20], **last}]
    with pytest.raises(ts.UnstorableError, match=f"'x': .*{message}"):
        imported(tmp_path, rows)
    assert len(imported(tmp_path, rows, select="theta")) == 21
