from pathlib import Path

import torch

import tracestore as ts
from tests.examples.ranks import launch
from tests.support import branching
from tracestore.loading.held_out import hold_out


def test_ranks_stop_together_with_the_same_weights_and_ranges(tmp_path):
    training, _ = hold_out(ts.save_dataset(branching, tmp_path / "traces", 150, seed=0))
    batch_size = (len(training) - 2) // 2  # The last step leaves a rank a single trace.
    script = Path(__file__).with_name("on_ranks.py")
    ranks = launch(script, tmp_path, batch_size, logs=tmp_path / "logs")
    trained = [batch for rank in ranks for batch in rank.batches]
    assert {each for batch in trained for each in batch} == {trace.id for trace in training}
    assert min(map(len, trained)) == 1
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert first[0] == second[0]
    torch.testing.assert_close(first[1], second[1], rtol=0, atol=0, equal_nan=True)
    assert first[2] == second[2] == (-99, 99)
