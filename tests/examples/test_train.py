import signal

import pytest
import torch

import tracestore as ts
from benchmarks import workloads
from tests.examples.ranks import EXAMPLES, LOOPBACK, launch
from tests.support import python
from tracestore.inference import InferenceNetwork

OPTIONS = "--batch-size", 4, "--num-traces", 200  # The first checkpoint is at step 10.


@pytest.fixture(scope="module")
def grammar(tmp_path_factory):
    """Each rank's batch has addresses that the other's lacks."""
    statements = ts.sample, ts.observe, torch.distributions
    folder = tmp_path_factory.mktemp("grammar")
    ts.save_dataset(workloads.grammar, folder, 120, args=statements, seed=0)
    return folder


def weights(folder):
    return InferenceNetwork.load(folder / "network.pt").state_dict()


def test_a_killed_and_resumed_run_ends_with_the_weights_of_an_unbroken_one(grammar, tmp_path):
    python(
        *("-m", "torch.distributed.run", "--nproc-per-node", 2),
        *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
        *(EXAMPLES / "train.py", grammar, tmp_path / "unbroken", *OPTIONS),
        env={**LOOPBACK, "OMP_NUM_THREADS": "1"},
    )
    command = "train.py", grammar, tmp_path / "broken", *OPTIONS
    killed = launch(*command, logs=tmp_path / "killed", kill_at=14)
    assert killed[1].code == -signal.SIGKILL and killed[0].code != 0
    resumed = launch(*command, logs=tmp_path / "resumed")
    for before, after in zip(killed, resumed):
        assert after.batches[:4] == before.batches[10:14]
    assert resumed[0].weights == resumed[1].weights and len(set(resumed[0].weights)) > 10
    assert set(resumed[0].batches[0]).isdisjoint(resumed[1].batches[0])
    expected, found = weights(tmp_path / "unbroken"), weights(tmp_path / "broken")
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_lone_process_finishes_the_epoch_that_two_ranks_began(grammar, tmp_path):
    command = "train.py", grammar, tmp_path / "run", *OPTIONS
    killed = launch(*command, logs=tmp_path / "two", kill_at=12)
    [alone] = launch(*command, logs=tmp_path / "one", ranks=None)
    batches = [*killed[0].batches[:10], *killed[1].batches[:10], *alone.batches]
    training = ts.OfflineDataset(grammar).split([0.95, 0.05], stable=True)[0]
    seen = [each for batch in batches for each in batch][: len(training)]
    assert sorted(seen) == sorted(trace.id for trace in training)
