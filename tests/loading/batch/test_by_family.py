import pytest
import torch

import tracestore as ts
from benchmarks import workloads
from tests.support import imaging


def test_the_groups_hold_every_choice_once_with_its_place_address_and_prior(tmp_path):
    statements = ts.sample, ts.observe, torch.distributions
    dataset = ts.save_dataset(workloads.grammar, tmp_path, 20, args=statements, seed=0)
    [batch] = ts.make_loader(dataset, 20)
    groups, traces = batch.by_family(dataset.addresses), batch.traces
    names = list(dataset.addresses)
    assert [(g.family, g.parameters) for g in groups] == [
        ("Categorical", {"probs": (4,)}),
        ("Normal", {"loc": (), "scale": ()}),
    ]
    places = set()
    for group in groups:
        scores = group.distribution.log_prob(group.values)
        assert group.mask.shape == scores.shape and group.mask.all()
        columns = group.rows, group.positions, group.address_ids, group.values, scores
        for row, position, number, value, score in zip(*columns):
            variable = traces[row].variables_controlled[position]
            assert (variable.address, variable.value) == (names[number], value)
            torch.testing.assert_close(variable.distribution.log_prob(value), score)
            places.add((int(row), int(position)))
    assert len(places) == sum(map(len, groups)) == sum(t.length_controlled for t in traces)
    backwards = batch.by_family(names[::-1])[0].address_ids
    assert torch.equal(backwards, len(names) - 1 - groups[0].address_ids)


def test_shapes_get_groups_of_their_own_and_a_batch_without_choices_none():
    batch = ts.OnlineDataset(imaging, 30, seed=0).__getitems__(range(30))
    assert sorted(group.values.shape[1:] for group in batch.by_family()) == [
        (),
        (1,),
        (2,),
        (3,),
        (4,),
    ]
    assert ts.collate([ts.Trace([ts.Variable("y", 1.0, kind="observed")])]).by_family() == []


def test_padded_fills_up_short_and_missing_values():
    values = [torch.ones(1, 2), None, torch.full([2, 1], 2.0), torch.ones(0, 2)]
    traces = [[] if v is None else [ts.Variable("y", v, kind="observed")] for v in values]
    batch = ts.collate(map(ts.Trace, traces))
    padded, mask = batch.padded("y", fill=-1)
    assert padded.flatten(1).tolist() == [[1, 1, -1, -1], [-1] * 4, [2, -1, 2, -1], [-1] * 4]
    assert torch.equal(mask, padded != -1)
    with pytest.raises(KeyError, match="no address or name 'x'"):
        batch.padded("x")
    mixed = ts.collate([ts.Trace([ts.Variable("y", v)]) for v in (1.0, [1.0])])
    with pytest.raises(ts.NotStackableError, match="float32 of 0 dimensions and float32 of 1"):
        mixed.padded("y")
