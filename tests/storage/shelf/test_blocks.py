"""The same traces give the same blocks, however they are handed over."""

import numpy as np
import pytest

from tracestore.storage.columnar.bulk import pack_statements
from tracestore.storage.manifest.records import Plan
from tracestore.storage.shelf import writer
from tracestore.storage.shelf.writer import write_shelf
from tracestore.trace.executed import Executed
from tracestore.trace.site import CONTROLLED, OBSERVED, TAG, make_site

COUNT = 4000


def rows(start, stop):
    """Columns that vary, that never do, and that do only from block to block, in an odd size."""
    numbers = np.arange(start, stop)
    arrays = {
        CONTROLLED: np.sin(numbers[:, None] + np.arange(10.0)).astype(np.float32),
        OBSERVED: np.repeat(numbers[:, None] // 700, 3, 1).astype(np.uint8),
        TAG: np.ones((1, 50), np.float32),
    }
    statements = [
        Executed(
            [make_site(kind, kind, kind, ("tensor", each.dtype.name, each.shape[1:]), None, ())],
            each.view(np.uint8),
        )
        for kind, each in arrays.items()
    ]
    return pack_statements(statements, np.zeros(len(numbers)), 7, start)


@pytest.mark.parametrize("size", [37, 1000, COUNT])
def test_blocks_depend_neither_on_chunks_nor_on_how_they_are_encoded(size, tmp_path, monkeypatch):
    plan = Plan("0" * 16, "write", 0, None, {}, {})
    monkeypatch.setattr(writer, "_KEYS_TOGETHER", 5)
    chunks = (rows(start, min(start + size, COUNT)) for start in range(0, COUNT, size))
    write_shelf(tmp_path / "chunked", plan, 0, chunks)
    monkeypatch.setattr(writer, "_ENCODED_BYTES", 1)
    monkeypatch.setattr(writer, "stride_of", lambda rows, column: None)
    write_shelf(tmp_path / "block by block", plan, 0, [rows(0, COUNT).take(np.arange(COUNT))])
    assert (tmp_path / "chunked").read_bytes() == (tmp_path / "block by block").read_bytes()
