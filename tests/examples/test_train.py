import re
import signal

import pytest
import torch

import tracestore as ts
from benchmarks import workloads
from tests.examples.ranks import EXAMPLES, LOOPBACK, launch
from tests.support import python

OPTIONS = "--batch-size", 8, "--checkpoint-every", 2, "--epochs", 2
STEPS = 5  # 75 traces on 2 ranks.


@pytest.fixture(scope="module")
def grammar(tmp_path_factory):
    """Each rank's batch has addresses that the other's lacks."""
    folder = tmp_path_factory.mktemp("grammar")
    statements = ts.sample, ts.observe, torch.distributions
    ts.save_dataset(workloads.grammar, folder / "raw", 75, args=statements, seed=0)
    ts.sort_dataset(folder / "raw", folder / "sorted")
    return folder / "sorted"


def digests(*outputs):
    return re.findall(r"ends with weights (\w+)", "".join(outputs))


def ids(*batch_lists):
    return sorted(each for batches in batch_lists for batch in batches for each in batch)


def test_a_killed_and_resumed_run_ends_with_the_weights_of_an_unbroken_one(grammar, tmp_path):
    unbroken = python(
        *("-m", "torch.distributed.run", "--nproc-per-node", 2),
        *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
        *(EXAMPLES / "train.py", grammar, tmp_path / "unbroken.pt", *OPTIONS),
        env={**LOOPBACK, "OMP_NUM_THREADS": "1"},
    )
    first, second = digests(unbroken.stdout)
    assert first == second

    command = "train.py", grammar, tmp_path / "broken.pt", *OPTIONS
    killed = launch(*command, "--num-workers", 1, logs=tmp_path / "killed", kill_at=STEPS + 4)
    assert killed[1].code == -signal.SIGKILL and killed[0].code != 0
    resumed = launch(*command, logs=tmp_path / "resumed")
    for before, after in zip(killed, resumed):
        assert "resumes at epoch 1, step 2" in after.out
        assert len(after.batches) == STEPS - 2
        assert after.batches[:2] == before.batches[STEPS + 2 :]
    assert digests(*(rank.out for rank in resumed)) == [first, first]

    expected, found = (torch.load(tmp_path / name) for name in ("unbroken.pt", "broken.pt"))
    torch.testing.assert_close(found["network"], expected["network"], rtol=0, atol=0)
    assert found["network"]["heads.0.weight"].any()


def test_a_lone_process_finishes_the_epoch_that_two_ranks_began(grammar, tmp_path):
    command = "train.py", grammar, tmp_path / "run.pt", *OPTIONS, "--epochs", 1
    killed = launch(*command, "--view", "sub_batches", logs=tmp_path / "two", kill_at=4)
    [alone] = launch(*command, logs=tmp_path / "one", ranks=None)
    seen = ids(*(rank.batches[:2] for rank in killed), alone.batches)
    assert seen == sorted(trace.id for trace in ts.OfflineDataset(grammar))


def test_a_save_that_fails_halfway_leaves_the_last_checkpoint(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    from examples.train import restore, save

    saved, broken, restored = (torch.nn.Linear(2, 2) for _ in range(3))
    save({"network": saved}, tmp_path / "run.pt")
    broken.state_dict = lambda: {"unpicklable": (each for each in ())}
    with pytest.raises(TypeError, match="pickle"):
        save({"network": broken}, tmp_path / "run.pt")
    restore({"network": restored}, tmp_path / "run.pt")
    assert torch.equal(restored.weight, saved.weight)
