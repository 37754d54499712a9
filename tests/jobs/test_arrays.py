import pytest
import torch
from torch.distributions import Independent, Normal

import tracestore as ts


def test_lists_keep_double_precision(tmp_path):
    with ts.TraceWriter(tmp_path) as writer:
        writer.add_arrays(tags={"time": [1700000000.25, 1e300]})
    assert ts.OfflineDataset(tmp_path).stack("time")["time"].tolist() == [1700000000.25, 1e300]


def test_a_prior_with_a_row_for_each_trace_is_refused(tmp_path):
    prior = Independent(Normal(torch.zeros(4, 10), 1.0), 1)
    with ts.TraceWriter(tmp_path) as writer, pytest.raises(ValueError, match="that of one trace"):
        writer.add_arrays({"x": prior.sample()}, distributions={"x": prior})
