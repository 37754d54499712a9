import tracestore as ts


def test_lists_keep_double_precision(tmp_path):
    with ts.TraceWriter(tmp_path) as writer:
        writer.add_arrays(tags={"time": [1700000000.25, 1e300]})
    assert ts.OfflineDataset(tmp_path).stack("time")["time"].tolist() == [1700000000.25, 1e300]
