import shutil
from itertools import islice

import pytest
from torchdata.stateful_dataloader import StatefulDataLoader

import tracestore as ts
from tests.support import shelves


@pytest.mark.parametrize("options", [{}, {"weights": [1]}, {"steps_per_epoch": 5}], ids=str)
def test_a_state_from_the_last_batch_loads_on_another_world_size(raw_path, options):
    old = ts.TraceStream([raw_path], 16, rank=0, world_size=2, **options)
    batches = iter(old)
    list(islice(batches, len(old)))
    new = ts.TraceStream([raw_path], 16, **options)
    new.load_state_dict(old.state_dict())
    assert (list(new), new.epoch, len(list(new))) == ([], 1, len(new))


def test_workers_refuse_another_world_size_within_an_epoch(raw_path):
    def loader(world_size):
        stream = ts.TraceStream(raw_path, 8, rank=0, world_size=world_size)
        return StatefulDataLoader(stream, batch_size=None, num_workers=2)

    old, new = loader(2), loader(4)
    list(islice(old, 6))
    new.load_state_dict(old.state_dict())
    with pytest.raises(ValueError, match="from 2 ranks and this stream has 4"):
        list(new)


def test_a_stream_takes_its_datasets_policy_for_damage(raw_path, tmp_path):
    shutil.copytree(raw_path, tmp_path, dirs_exist_ok=True)
    shelves(tmp_path)[0].unlink()
    stream = ts.TraceStream(ts.OfflineDataset(tmp_path, on_damage="warn"), 32)
    assert sum(batch.skipped for batch in stream) == 100
