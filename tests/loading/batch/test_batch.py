import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from torch.distributions import Categorical, Normal, Uniform
from torch.utils.data import ConcatDataset, DataLoader

import tracestore as ts
from tests.support import branching, imaging

SHUFFLED = torch.randperm(60, generator=torch.Generator().manual_seed(0)).tolist()


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    path = tmp_path_factory.mktemp("images")
    return ts.save_dataset(imaging, path, 60, 25, seed=0, prior_inflation=True)


@pytest.fixture(params=["read", "pickled", "collated"])
def batch(request, images):
    read = images.__getitems__(SHUFFLED)
    if request.param == "pickled":
        return pickle.loads(pickle.dumps(read))
    return read if request.param == "read" else ts.collate([images[i] for i in SHUFFLED])


def flat(trace):
    return torch.cat([v.value.reshape(-1).float() for v in trace.variables_controlled])


def test_a_batch_is_in_the_order_of_its_indices(images, batch):
    traces = [images[index] for index in SHUFFLED]
    assert (len(batch), batch.traces, batch.ids) == (60, traces, [t.id for t in traces])
    for key in ("k", "y", "image", "noise"):
        assert torch.equal(batch[key], torch.stack([trace[key] for trace in traces]))
    assert batch["label"] == [trace["label"] for trace in traces]
    assert [len(each) for each in batch["ragged"]] == batch["k"].tolist()
    assert batch.log_importance_weights.tolist() == [t.log_importance_weight for t in traces]
    assert "mean length 2.0" in repr(batch)


def test_sub_batches_partition_the_batch_by_structure(batch):
    subs, traces = batch.sub_batches, batch.traces
    assert sorted(row for sub in subs for row in sub.rows.tolist()) == list(range(60))
    assert len({sub.structure_hash for sub in subs}) == len(subs) == 4
    for sub in subs:
        own = [traces[row] for row in sub.rows]
        assert {trace.structure_hash for trace in own} == {sub.structure_hash}
        assert sub.addresses == ("k", "spots")
        assert torch.equal(sub.latents(), torch.stack([flat(trace) for trace in own]))
        assert torch.equal(sub.log_importance_weights, batch.log_importance_weights[sub.rows])
        for key in ("k", "spots", "y", "image", "noise", "ragged"):
            assert torch.equal(sub[key], torch.stack([trace[key] for trace in own]))
        assert sub["k"].dtype == torch.int64


def test_a_key_that_does_not_stack_points_to_by_address(batch, sorted_path):
    with pytest.raises(ts.NotStackableError, match=r"'spots' differs.*float32\[\d\].*by_address"):
        batch["spots"]
    mixed = ts.OfflineDataset(sorted_path).__getitems__([0, 399])
    with pytest.raises(ts.NotStackableError, match="'z#2' is in only 1 of the 2.*by_address"):
        mixed["z#2"]
    assert "z" in mixed and "z#2" not in mixed


def test_by_address_gathers_each_choice_with_its_row_position_and_distribution(raw_path):
    batch = ts.OfflineDataset(raw_path).__getitems__(range(50))
    traces, groups = batch.traces, batch.by_address()
    assert list(groups) == ["k", "z", "z#2", "z#3"]
    assert sum(map(len, groups.values())) == sum(trace.length_controlled for trace in traces)
    for address, group in groups.items():
        scores = group.distribution.log_prob(group.values)
        for row, position, value, score in zip(group.rows, group.positions, group.values, scores):
            variable = traces[row].variables_controlled[position]
            assert (variable.address, variable.value) == (address, value)
            assert variable.distribution.log_prob(value) == score


def test_an_address_with_several_shapes_has_parts_that_stack(batch):
    spots = batch.by_address()["spots"]
    assert [len(value) for value in spots.values] == (batch["k"] + 1).tolist()
    with pytest.raises(ts.NotStackableError, match="parts"):
        spots.distribution  # noqa: B018
    assert sorted(part.values.shape[1] for part in spots.parts) == [1, 2, 3, 4]
    assert all(part.distribution.batch_shape == part.values.shape for part in spots.parts)


def test_one_address_with_two_families_stacks_its_values_in_order():
    families = [Normal(0.0, 1.0), Uniform(0.0, 1.0)]
    traces = [ts.Trace([ts.Variable("x", float(n), families[n % 2])]) for n in range(5)]
    assert ts.collate(traces)["x"].tolist() == [0, 1, 2, 3, 4]
    assert len(ts.collate(traces).sub_batches) == 2


def test_packed_and_padded_hold_every_choice(images, batch):
    packed, names = batch.packed(images.addresses), list(images.addresses)
    padded = packed.padded()
    assert torch.equal(packed.address_ids, batch.packed(names).address_ids)
    for row, trace in enumerate(batch.traces):
        first, last = packed.offsets[row : row + 2]
        assert [names[n] for n in packed.address_ids[first:last]] == ["k", "spots"]
        values = packed.values[packed.value_offsets[first] : packed.value_offsets[last]]
        assert torch.equal(values, flat(trace))
        assert torch.equal(padded.values[row, 1, : len(trace["spots"])], trace["spots"])
    assert padded.values.abs().sum() == pytest.approx(packed.values.abs().sum())


def test_padding_is_masked_and_ids_are_those_of_the_whole_dataset(sorted_path):
    dataset = ts.OfflineDataset(sorted_path)
    k, z, z2, z3 = (dataset.addresses[address].id for address in ("k", "z", "z#2", "z#3"))
    padded = dataset.__getitems__([0, 399]).packed(dataset.addresses).padded()
    assert padded.address_ids.tolist() == [[k, z, -1, -1], [k, z, z2, z3]]
    assert torch.equal(padded.mask, padded.address_ids >= 0)


def test_address_ids_are_places_in_the_given_addresses(images):
    stored, names = images.__getitems__([3]), ["other", "spots", "k"]
    for each in (stored, pickle.loads(pickle.dumps(stored)), ts.collate([images[3]])):
        assert each.packed(names).address_ids.tolist() == [2, 1]
        assert [int(group.address_ids) for group in each.by_family(names)] == [2, 1]
    with pytest.raises(KeyError, match="'spots', which isn't among"):
        stored.packed(["k"])


def test_address_ids_need_addresses_and_nothing_else_does(batch):
    packed, embedding = batch.packed(), torch.nn.Embedding(9, 2)
    values, ids, mask = packed.padded()
    assert mask.sum() == 2 * len(batch) == sum(len(group.values) for group in batch.by_family())
    assert values.abs().sum() == pytest.approx(packed.values.abs().sum())
    uses = [lambda: batch.by_family()[0].address_ids, lambda: embedding(ids), lambda: ids[mask]]
    uses += [lambda: packed.address_ids.tolist(), lambda: ids > 0, lambda: torch.cat([ids, ids])]
    for use in uses:
        with pytest.raises(ValueError, match=r"by_family\(training.addresses\)"):
            use()


def test_observations_split_sub_batches_and_tags_do_not():
    def trace(size, tag):
        seen = ts.Variable("y", torch.ones(size), kind="observed")
        return ts.Trace([ts.Variable("x", 1.0), seen, ts.Variable("t", tag, kind="tag")])

    batch = ts.collate([trace(2, "a"), trace(3, 1), trace(2, [1]), trace(3, 2)])
    first, second = batch.sub_batches
    assert (first["y"].shape, first["t"]) == ((2, 2), ["a", [1]])
    assert (second["y"].shape, second["t"].tolist()) == ((2, 3), [1, 2])
    with pytest.raises(ts.NotStackableError, match=r"by_address\(kind='observed'\)"):
        batch["y"]


def test_a_trace_without_a_choice_is_stored_and_batched(tmp_path):
    dataset = ts.save_dataset(lambda: ts.observe("y", Normal(0.0, 1.0)), tmp_path, 5, seed=0)
    [batch] = ts.make_loader(dataset, 8)
    [sub] = batch.sub_batches
    assert (sub.addresses, sub.latents().shape, sub["y"].shape) == ((), (5, 0), (5,))
    assert batch.by_address() == {}
    assert batch.packed().padded().values.shape == (5, 0, 0)


def test_latents_in_double_precision_are_exact():
    values = [
        torch.tensor(2**40 + 1),
        torch.tensor([0.1], dtype=torch.float64),
        torch.tensor(1 + 2j),
    ]
    [sub] = ts.collate([ts.Trace(ts.Variable(str(n), v) for n, v in enumerate(values))]).sub_batches
    assert sub.latents(torch.float64).tolist() == [[2**40 + 1, 0.1, 1, 2]]
    assert torch.equal(sub.latents(), sub.latents(torch.float64).float())


def test_sub_batches_of_one_width_share_nothing():
    seen = ts.Variable("y", torch.ones(2), kind="observed")
    shapes = {"a": 3, "b": 3, "c": 3, "d": 0, "e": 0, "f": 1, "g": 3}
    traces = [
        ts.Trace([ts.Variable(address, torch.rand(width)), seen])
        for address, width in shapes.items()
        for _ in range(2)
    ]
    first, *others = ts.collate(traces).sub_batches
    weight = torch.ones((), requires_grad=True)
    latents = [sub.latents() for sub in others]
    loss = sum((weight * each).sum() for each in (*latents, *(sub["y"] for sub in others)))
    first.latents().zero_(), first["y"].zero_()
    loss.backward()
    assert [row.tolist() for each in latents for row in each] == [
        flat(trace).tolist() for trace in traces[2:]
    ]


def test_changing_a_tensor_in_place_never_alters_a_later_read(batch):
    def everything():
        sub, group = batch.sub_batches[0], batch.by_address()["k"]
        return [
            *(holder[key] for holder in (batch, sub) for key in ("k", "y", "image", "noise")),
            *(sub.latents(), sub.rows, sub.distribution("spots").loc, batch.log_importance_weights),
            *(
                group.values,
                group.rows,
                group.positions,
                *batch.packed(["k", "spots"]),
                batch.traces[0]["y"],
            ),
        ]

    before = [tensor.clone() for tensor in everything()]
    for tensor in everything():
        tensor += 1
    assert all(map(torch.equal, everything(), before))


def test_every_tensor_follows_the_batch_to_its_device(batch):
    moved = batch.pin_memory().to("meta")
    sub, group = moved.sub_batches[0], moved.by_address()["k"]
    tensors = [moved["y"], moved["k"], sub["image"], sub["spots"], sub.latents(), sub.rows]
    tensors += [
        sub.distribution("spots").loc,
        group.values,
        group.rows,
        *moved.packed(["k", "spots"]),
    ]
    assert {tensor.device.type for tensor in tensors} == {"meta"}
    assert torch.equal(moved.to("cpu")["y"], batch["y"])


def test_staged_tensors_give_the_same_values(batch):
    staged = batch._staged(None, torch.clone)
    assert torch.equal(staged["image"], batch["image"])
    for own, plain in zip(staged.sub_batches, batch.sub_batches):
        assert torch.equal(own.latents(), plain.latents()) and torch.equal(own["y"], plain["y"])


def test_a_batch_crosses_from_a_worker_as_a_few_buffers(tmp_path):
    def wide():
        for n in range(100 + int(ts.sample("k", Categorical(torch.ones(20))))):
            ts.sample(f"x{n}", Normal(0.0, 1.0))
        ts.observe("y", Normal(torch.zeros(5000), 1.0))

    def count_buffers(batch):
        buffers = []
        ForkingPickler.loads(ForkingPickler.dumps(batch))
        pickle.dumps(batch, protocol=5, buffer_callback=buffers.append)
        return batch, len(buffers)

    dataset = ts.save_dataset(wide, tmp_path, 20, seed=0)
    [(batch, buffers)] = DataLoader(dataset, batch_size=20, collate_fn=count_buffers, num_workers=1)
    assert buffers <= 3
    assert batch.traces == list(dataset)
    assert batch.indices.tolist() == list(range(20))


def test_collate_serves_concatenated_and_online_datasets(raw_path):
    both = ConcatDataset([ts.OfflineDataset(raw_path), ts.OnlineDataset(branching, 400, seed=0)])
    [batch] = DataLoader(both, batch_sampler=[[7, 407]], collate_fn=ts.collate)
    assert batch.traces[0] == batch.traces[1] == both[7]


def test_a_forgotten_collate_is_named(raw_path):
    with pytest.raises(TypeError, match="collate_fn=tracestore.collate"):
        next(iter(DataLoader(ts.OfflineDataset(raw_path), batch_size=4)))


def test_reprs_are_short_and_say_what_is_inside(images, batch):
    assert repr(batch) == "<Batch of 60 traces in 4 sub-batches, mean length 2.0>"
    assert repr(images).endswith(": 60 traces in 3 shelves, unsorted>")
    assert repr(images[0].variable("image")) == "<Variable 'image' = float32[40, 40], observed>"
