import math

import pytest
import torch

import tracestore as ts
from tests.storage.harm import in_child
from tests.support import imaging
from tracestore.loading import stored


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return ts.save_dataset(imaging, tmp_path_factory.mktemp("imaging"), 120, 50, seed=0)


def agrees(found, values):
    values = values.double()
    expected = values.mean(0), values.std(0), values.amin(0), values.amax(0)
    torch.testing.assert_close((found.mean, found.std, found.min, found.max), expected)
    return True


def test_they_equal_those_of_the_stacked_values_however_the_pass_is_cut(dataset, monkeypatch):
    monkeypatch.setattr(stored, "_SCAN_TRACES", 7)
    found = dataset.statistics()
    for key, values in dataset.stack(["k", "image", "noise", "y"]).items():
        assert (found[key].count, found[key].nonfinite) == (120, 0)
        assert agrees(found[key], values)


def test_values_of_several_shapes_are_pooled_and_text_is_only_counted(dataset):
    found = dataset.statistics(["spots", "label"])
    assert list(found) == ["spots", "label"]
    assert agrees(found["spots"], torch.cat([trace["spots"] for trace in dataset]))
    assert found["label"].count == 120 and found["label"].mean.isnan()


def test_a_part_has_its_own_and_rare_addresses_count_their_traces(raw_path):
    part = ts.OfflineDataset(raw_path).split([0.5, 0.5])[0]
    found, long = part.statistics("z#3")["z#3"], part.filter(address="z#3")
    assert 0 < found.count == len(long) < len(part)
    assert agrees(found, long.stack("z#3")["z#3"])


def test_nonfinite_values_are_counted_and_left_out(tmp_path):
    x = torch.tensor([[1e9 + 1, math.nan], [1e9 + 3, math.inf], [1e9 + 5, -math.inf]], dtype=float)
    with ts.TraceWriter(tmp_path) as writer:
        writer.add_arrays({"t": torch.tensor([1.0, math.nan, 3.0])}, {"x": x})
    found = ts.OfflineDataset(tmp_path).statistics()
    assert (found["t"].nonfinite, found["t"].mean, found["x"].nonfinite) == (1, 2, 3)
    assert (found["x"].mean[0], found["x"].std[0]) == (1e9 + 3, 2)
    assert found["x"].max[1].isnan()


def test_an_unknown_key_is_named(dataset):
    with pytest.raises(KeyError, match="no address or name 'imag'"):
        dataset.statistics("imag")


def of_lengths(path, lengths):
    with ts.TraceWriter(path) as writer:
        for length in lengths:
            values = torch.arange(float(length)) + length
            writer.add(ts.Trace([ts.Variable("y", values, kind="observed")]))
    return ts.OfflineDataset(path)


def test_a_part_with_only_one_of_the_shapes_is_described_element_by_element(tmp_path):
    dataset = of_lengths(tmp_path, [3, 3, 0, 5])
    assert dataset[:2].statistics()["y"].mean.tolist() == [3, 4, 5]
    assert agrees(dataset.statistics()["y"], torch.cat([trace["y"] for trace in dataset]))


def test_many_lengths_take_no_more_memory_than_their_values(tmp_path):
    dataset = of_lengths(tmp_path, range(20_000, 20_200))  # 16 MB
    found = in_child(lambda: dataset.statistics()["y"].max.item(), memory=100 << 20)
    assert found == 2 * 20_199 - 1
