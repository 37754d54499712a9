import pytest

import tracestore as ts
from tests.examples.ranks import launch

STEPS = 7  # 400 traces, 2 ranks, batches of 32: the last step is short.


def epochs_of(ranks):
    """For each epoch, the ids in the order in which the ranks got them."""
    assert ranks[0].weights == ranks[1].weights
    steps = [first + second for first, second in zip(*(r.batches for r in ranks), strict=True)]
    assert len(steps) % STEPS == 0
    starts = range(0, len(steps), STEPS)
    return [[each for step in steps[at : at + STEPS] for each in step] for at in starts]


@pytest.mark.parametrize(
    ("script", "options"), [("with_lightning.py", ["--devices", 2]), ("with_accelerate.py", [])]
)
def test_each_trace_comes_once_in_a_new_order_each_epoch_also_after_a_restart(
    script, options, sorted_path, tmp_path
):
    command = script, sorted_path, tmp_path / "run", "--batch-size", 32, *options
    epochs = epochs_of(launch(*command, "--epochs", 2, logs=tmp_path / "first"))
    assert len(epochs) == 2
    epochs += epochs_of(launch(*command, "--epochs", 4, logs=tmp_path / "second"))
    assert len(epochs) == 4

    everything = sorted(trace.id for trace in ts.OfflineDataset(sorted_path))
    assert all(sorted(epoch) == everything for epoch in epochs)
    assert len(set(map(tuple, epochs))) == 4


@pytest.mark.parametrize("saved_at", [3, STEPS])
def test_lightning_goes_on_from_the_step_of_its_checkpoint(saved_at, sorted_path, tmp_path):
    options = "--devices", 2, "--batch-size", 32, "--epochs", 2, "--checkpoint-every", saved_at
    command = "with_lightning.py", sorted_path, tmp_path / "run", *options
    killed = launch(*command, logs=tmp_path / "killed", kill_at=saved_at + 2)
    resumed = launch(*command, logs=tmp_path / "resumed")

    dataset = ts.OfflineDataset(sorted_path)
    for rank, (before, after) in enumerate(zip(killed, resumed)):
        loader = ts.make_loader(dataset, 32, rank=rank, world_size=2)
        unbroken = [batch.ids for _ in range(2) for batch in loader]
        assert before.batches[:saved_at] + after.batches == unbroken
