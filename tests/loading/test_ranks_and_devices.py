import os

import pytest
import torch
from accelerate import PartialState
from accelerate.data_loader import prepare_data_loader, skip_first_batches
from torch.distributions import AffineTransform, Normal, TransformedDistribution
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader

import tracestore as ts

SHELL = {
    "SLURM_JOB_ID": "1",
    "SLURM_STEP_ID": "0",
    "SLURM_PROCID": "0",
    "SLURM_STEP_NUM_TASKS": "4",
    "SLURM_PTY_PORT": "40000",
}


@pytest.fixture
def dataset(sorted_path):
    return ts.OfflineDataset(sorted_path)


def test_an_interactive_slurm_shell_gets_every_trace(dataset, monkeypatch):
    for name, value in SHELL.items():
        monkeypatch.setenv(name, value)
    with pytest.warns(UserWarning, match="interactive shell"):
        assert sum(map(len, ts.make_loader(dataset, 10))) == 400
    monkeypatch.setenv("SLURM_TASK_PID", str(os.getpid()))  # srun python, typed in that shell.
    assert sum(map(len, ts.make_loader(dataset, 10))) == 100


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("kind", ["sampler", "stream"])
def test_accelerate_is_stopped_from_sharding_twice_on_every_rank(dataset, kind, rank, workers):
    PartialState(cpu=True)
    ranks = {"rank": rank, "world_size": 2}
    if kind == "stream":
        loader = DataLoader(ts.TraceStream(dataset, 8, **ranks), None, num_workers=workers)
    else:
        sampler = ts.DistributedTraceBatchSampler(dataset, 8, **ranks)
        loader = DataLoader(
            dataset, batch_sampler=sampler, collate_fn=ts.collate, num_workers=workers
        )
        assert len(list(skip_first_batches(loader, 5))) == 20
    prepared = prepare_data_loader(loader, torch.device("cpu"), 2, rank, put_on_device=True)
    with pytest.raises(ValueError, match=r"Leave it out of prepare\(\)"):
        next(iter(prepared))


def test_loading_ignores_the_default_device(dataset):
    expected = [batch["y"] for batch in ts.make_loader(dataset, 100)]
    torch.set_default_device("meta")  # It stands in for "cuda".
    try:
        for workers in (0, 1):
            batches = list(ts.make_loader(dataset, 100, num_workers=workers))
            assert all(map(torch.equal, expected, (batch["y"] for batch in batches)))
            assert len(list(ts.make_loader(ts.TraceStream(dataset, 100), num_workers=workers))) == 4
            assert len(list(ts.make_loader(dataset, 100, mix=1, num_workers=workers))) == 4
        k = batches[0].by_address()["k"]
        tensors = [k.distribution.log_prob(k.values), *batches[0].packed().padded()]
        tensors += [dataset.stack("y")["y"], dataset[0]["y"], dataset.statistics("y")["y"].std]
        assert {tensor.device.type for tensor in tensors} == {"cpu"}
    finally:
        torch.set_default_device(None)


class NoFloat64(TorchFunctionMode):
    """Makes the meta device refuse double precision in the way of Apple's."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if torch.is_tensor(result) and result.is_meta and result.dtype is torch.float64:
            raise TypeError("this device doesn't support float64")
        return result


def test_a_device_without_float64_is_sent_none(tmp_path):
    def model():
        z = ts.sample("z", TransformedDistribution(Normal(0.0, 1.0), AffineTransform(1.0, 2.0)))
        ts.observe("y", None, z.double())

    dataset = ts.save_dataset(model, tmp_path, 8, seed=0)
    assert next(iter(ts.make_loader(dataset, 8, device="meta")))["y"].dtype is torch.float64
    with NoFloat64():
        [batch] = ts.make_loader(dataset, 8, device="meta")
        [sub] = batch.sub_batches
        tensors = batch["y"], batch.log_importance_weights, sub.distribution("z").transforms[0].loc
    assert {(each.device.type, each.dtype) for each in tensors} == {("meta", torch.float32)}
