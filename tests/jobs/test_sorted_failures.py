"""A sorted dataset keeps the record of the runs that failed."""

from torch.distributions import Normal

import tracestore as ts


def flaky():
    if ts.sample("x", Normal(0.0, 1.0)) > 0.5:
        raise ArithmeticError("diverged")


def test_failures_are_listed_once_when_several_calls_share_a_sort(tmp_path):
    raw = ts.save_dataset(flaky, tmp_path / "raw", 20, seed=0, max_failures=40)
    ts.sort_dataset(tmp_path / "raw", tmp_path / "sorted", num_files=4, end_file_index=2)
    ts.sort_dataset(tmp_path / "raw", tmp_path / "sorted", num_files=4, begin_file_index=2)
    assert ts.OfflineDataset(tmp_path / "sorted").failures == raw.failures != ()
