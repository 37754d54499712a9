import multiprocessing
import os
import traceback
from itertools import islice

import pytest
import torch
from accelerate import PartialState
from accelerate.data_loader import prepare_data_loader, skip_first_batches
from torch.distributions import AffineTransform, Normal, TransformedDistribution
from torch.overrides import TorchFunctionMode
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.data import DataLoader

import tracestore as ts
from tests.support import ids
from tracestore.inference import InferenceNetwork, train

JOB = {"SLURM_JOB_ID": 7, "SLURM_PROCID": 0, "SLURM_NTASKS": 4}
SRUN = {**JOB, "SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 4}
TORCHRUN = {"RANK": 1, "WORLD_SIZE": 2}
ALONE = {
    "nothing": {},
    "a stray RANK": {"RANK": 3},
    "a stray WORLD_SIZE": {"WORLD_SIZE": 4},
    "a RANK that is no number": {"RANK": "captain", "WORLD_SIZE": 4},
    "an old batch script": JOB,
    "a new batch script": {**JOB, "SLURM_STEP_ID": -5},
    "a batch script that a task submitted": {**SRUN, "SLURM_STEP_ID": 2**32 - 5},
    "salloc's shell": {**SRUN, "SLURM_STEP_ID": 2**32 - 6},
    "srun --pty bash": {**SRUN, "SLURM_PTY_PORT": 40000},
    "srun -n 1": {**SRUN, "SLURM_STEP_NUM_TASKS": 1},
    "mpirun -n 1 in a job": {**SRUN, "PMI_SIZE": 1, "PMI_RANK": 0},
    "tasks that say they are alone": {**SRUN, "RANK": 0, "WORLD_SIZE": 1},
}
SEVERAL = {
    "srun's first task": SRUN,
    "srun's second task": {**SRUN, "SLURM_PROCID": 1},
    "srun from a shell": {**SRUN, "SLURM_PTY_PORT": 40000, "SLURM_TASK_PID": os.getpid()},
    "Open MPI": {**JOB, "OMPI_COMM_WORLD_SIZE": 4, "OMPI_COMM_WORLD_RANK": 0},
    "MPICH or Intel MPI": {"PMI_SIZE": 4, "PMI_RANK": 0},
    "MVAPICH": {"MV2_COMM_WORLD_SIZE": 4},
    "PMIx": {"PMIX_RANK": 2},
}
LOADERS = {
    "dataset": lambda dataset, **ranks: ts.make_loader(dataset, 10, **ranks),
    "stream": lambda dataset, **ranks: ts.make_loader(ts.TraceStream(dataset, 10, **ranks)),
    "weights": lambda dataset, **ranks: ts.TraceStream([dataset], 10, weights=[1], **ranks),
}


@pytest.fixture
def dataset(sorted_path):
    return ts.OfflineDataset(sorted_path)


@pytest.fixture
def launch(monkeypatch):
    """Sets a launcher's variables."""
    return lambda names: [monkeypatch.setenv(name, str(value)) for name, value in names.items()]


@pytest.fixture
def join_group():
    """Makes this process a rank of a group whose other members aren't there."""
    yield lambda rank, size: torch.distributed.init_process_group(
        "fake", store=FakeStore(), rank=rank, world_size=size
    )
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("case", ALONE)
def test_a_process_that_is_alone_gets_every_trace(dataset, launch, case):
    launch(ALONE[case])
    assert [len(set(ids(make(dataset)))) for make in LOADERS.values()] == [400] * 3


@pytest.mark.parametrize("case", SEVERAL)
def test_one_of_several_tasks_without_a_rank_is_refused(dataset, launch, case):
    launch(SEVERAL[case])
    for make in LOADERS.values():
        loader = make(dataset)
        with pytest.raises(ValueError, match=r"init_process_group.*torchrun.*world_size=1"):
            next(iter(loader))
        assert len(ids(make(dataset, world_size=1))) == 400
        assert len(ids(make(dataset, rank=1, world_size=4))) == 100


@pytest.mark.parametrize("kind", LOADERS)
def test_torchrun_gives_the_rank_also_under_srun(dataset, launch, kind):
    loader = LOADERS[kind](dataset)
    launch(SRUN | TORCHRUN)
    assert ids(loader) == ids(LOADERS[kind](dataset, rank=1, world_size=2))


@pytest.mark.parametrize("variables", [{}, SRUN], ids=["spawn", "srun"])
@pytest.mark.parametrize("kind", LOADERS)
def test_a_loader_made_and_loaded_before_the_group_is_right(
    dataset, launch, join_group, kind, variables
):
    batches = iter(given := LOADERS[kind](dataset, rank=2, world_size=4))
    list(islice(batches, 3))
    launch(variables)
    loader = LOADERS[kind](dataset)
    loader.load_state_dict(given.state_dict())
    assert loader.state_dict() == given.state_dict()
    assert len(loader) == (10 if variables else 40)
    join_group(2, 4)
    assert len(loader) == 10 and ids(loader) == ids(batches)


def test_a_look_before_the_group_starts_keeps_the_ranks_in_step(dataset, join_group):
    loader = ts.make_loader(dataset, 10)
    next(iter(loader))
    join_group(0, 2)
    assert ids(loader) == ids(ts.make_loader(dataset, 10, rank=0, world_size=2))


def test_a_spawned_worker_has_the_rank_of_its_parent(dataset, launch, join_group):
    stream = ts.TraceStream(dataset, 10)
    launch(SRUN)
    join_group(3, 4)
    loader = DataLoader(stream, None, num_workers=1, multiprocessing_context="spawn")
    assert ids(loader) == ids(ts.TraceStream(dataset, 10, rank=3, world_size=4))


def test_a_worker_without_a_rank_is_refused(dataset, launch):
    launch(SEVERAL["srun from a shell"])
    with pytest.raises(ValueError, match="init_process_group") as error:
        ids(DataLoader(ts.TraceStream(dataset, 10), None, num_workers=1))
    traceback.clear_frames(error.tb)  # Workers that are left to the collector take seconds to end.


def test_forked_ranks_count_their_own_epochs(dataset):
    stream = ts.TraceStream(dataset, 100)
    loader = DataLoader(stream, None, num_workers=1)
    ids(loader)
    rank = multiprocessing.get_context("fork").Process(
        target=lambda: os._exit(len(ids(loader)) // 400 + stream.epoch)
    )
    rank.start()
    rank.join()
    assert (rank.exitcode, stream.epoch) == (1 + 2, 1)


def test_train_never_trains_alone_on_a_share(dataset, launch, join_group):
    network = InferenceNetwork(dataset, width=8)
    with pytest.raises(ValueError, match="would train alone on that share"):
        train(network, ts.TraceStream(dataset, 10, rank=0, world_size=2), num_traces=10)
    launch(SRUN)
    with pytest.raises(ValueError, match="started 4 tasks.*init_process_group"):
        train(network, dataset, num_traces=10)
    join_group(1, 4)
    with pytest.raises(ValueError, match="rank 0 of 1, but this process is rank 1 of 4"):
        train(network, ts.TraceStream(dataset, 10, world_size=1), num_traces=10)


def test_train_in_a_batch_script_sees_every_trace(dataset, launch):
    launch(ALONE["a new batch script"] | ALONE["a stray WORLD_SIZE"])
    network, seen = InferenceNetwork(dataset, width=8), set()
    network.register_forward_pre_hook(lambda _, inputs: seen.update(inputs[0].ids))
    train(network, dataset, num_traces=400, validation=False, batch_size=200)
    assert len(seen) == 400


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
        tensors = [
            k.distribution.log_prob(k.values),
            *batches[0].packed(dataset.addresses).padded(),
        ]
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
