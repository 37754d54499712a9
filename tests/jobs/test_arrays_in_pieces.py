"""Long arrays are packed a piece at a time, and each row keeps what belongs to it."""

import numpy as np
import pytest

import tracestore as ts
from tracestore.jobs import arrays

X = np.arange(50.0)


@pytest.fixture
def batch(tmp_path, monkeypatch):
    monkeypatch.setattr(arrays, "_PIECE_BYTES", 2000)
    with ts.TraceWriter(tmp_path) as writer:
        writer.add_arrays(latents={"x": X}, log_importance_weights=-X / 64)
    return ts.collate(ts.OfflineDataset(tmp_path))


def test_each_row_keeps_its_weight(batch):
    assert batch["x"].tolist() == X.tolist()
    assert batch.log_importance_weights.tolist() == (-X / 64).tolist()


def test_each_row_gets_an_id_of_its_own(batch):
    assert len(set(batch.ids)) == len(X)
