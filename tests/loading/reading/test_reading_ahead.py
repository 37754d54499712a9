"""A thread reads ahead of the loop, and a dataset that fits in memory is read only once."""

import ctypes
import errno
import os
import threading
import tracemalloc
from collections import Counter
from itertools import groupby, islice
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import tracestore as ts
from tests.storage.harm import copy, flip_record, in_child
from tests.support import python, shelves
from tracestore.loading.batch.decoder import BatchDecoder
from tracestore.loading.reading import ahead
from tracestore.loading.reading.ahead import SHORTEST_STEP_SECONDS
from tracestore.loading.reading.buffer import Buffer
from tracestore.storage.columnar import columns
from tracestore.storage.columnar.block import Block
from tracestore.storage.columnar.growing import GrowingColumn
from tracestore.storage.shelf.reader import Shelf

COUNT, SIZE = 6000, 50
READER, MAIN = "tracestore reader", "MainThread"
ORDERS = {
    "shuffled": lambda dataset: ts.make_loader(dataset, SIZE),
    "mix": lambda dataset: ts.make_loader(dataset, SIZE, mix=2),
    "stream": lambda dataset: ts.TraceStream(dataset, SIZE),
    "stream with mix": lambda dataset: ts.TraceStream(dataset, SIZE, mix=2, buffer_size=1000),
}
every_order = pytest.mark.parametrize("make", ORDERS.values(), ids=ORDERS)


@pytest.fixture(scope="module", params=[40, 2000], ids=["small rows", "large rows"])
def path(request, tmp_path_factory):
    """Trace i has the choice t = i, and an observation x that is -i throughout."""
    path, t = tmp_path_factory.mktemp("numbered"), np.arange(COUNT, dtype="f4")
    with ts.TraceWriter(path, num_traces_per_file=1000) as writer:
        writer.add_arrays({"t": t}, {"x": -t[:, None].repeat(request.param, 1)})
    return path


@pytest.fixture(autouse=True)
def thread_for_any_loop(monkeypatch):
    """These loops have no step, so they would otherwise make their batches themselves."""
    monkeypatch.setattr(ahead, "SHORTEST_STEP_SECONDS", -1)


@pytest.fixture
def clock(monkeypatch):
    """A clock that stands still until a test moves it, with the usual rule for using a thread."""
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(ahead, "SHORTEST_STEP_SECONDS", SHORTEST_STEP_SECONDS)
    monkeypatch.setattr(ahead, "perf_counter", lambda: clock.now)
    return clock


def opened(path, fits=False, **options):
    """Unless it is to fit in memory, the dataset takes about six buffers."""
    size = COUNT * (ts.OfflineDataset(path)[0]["x"].nbytes + 80)
    return ts.OfflineDataset(path, memory_limit=size * 2 if fits else size * 2 // 3, **options)


def checked(batch):
    indices = torch.from_numpy(batch.indices)
    assert (batch["t"] == indices).all() and (batch["x"] == -indices[:, None]).all()
    return indices.tolist()


def readers():
    return [thread for thread in threading.enumerate() if thread.name == READER]


@pytest.fixture
def reads(monkeypatch):
    """The blocks whose data has been read, each with the thread that read it."""
    log, records = [], Shelf.records

    def logged(shelf, number, keys_only=False):
        if not keys_only:
            log.append(((shelf.entry.part, number), threading.current_thread()))
        return records(shelf, number, keys_only)

    monkeypatch.setattr(Shelf, "records", logged)
    return log


def fail_at(monkeypatch, block):
    records = Shelf.records

    def failing(shelf, number, keys_only=False):
        if (shelf.entry.part, number) == block and not keys_only:
            raise OSError(errno.EIO, "the disk failed")
        return records(shelf, number, keys_only)

    monkeypatch.setattr(Shelf, "records", failing)


@every_order
def test_a_thread_reads_and_ends_with_the_loop(path, make, reads):
    loader = make(opened(path))
    reads.clear()
    assert sorted(index for batch in loader for index in checked(batch)) == list(range(COUNT))
    assert threading.current_thread() not in {thread for _, thread in reads} != set()
    assert not readers()
    for _ in loader:
        assert len(readers()) == 1
        break
    assert not readers()
    with pytest.raises(ZeroDivisionError):
        sum(len(batch) / 0 for batch in loader)
    assert not readers()


def test_the_system_has_ended_one_epochs_thread_before_the_next_begins(path, monkeypatch):
    """Otherwise the next thread gets a heap of its own, and the old one's memory isn't reused."""
    libc, key, run = ctypes.CDLL(None), ctypes.c_uint(), ahead._ReadyQueue._run
    libc.pthread_key_create(ctypes.byref(key), libc.usleep)

    def slow_to_exit(queue):
        """The C library calls `usleep` with this value after Python is done with the thread."""
        libc.pthread_setspecific(key, ctypes.c_void_p(200_000))
        run(queue)

    monkeypatch.setattr(ahead._ReadyQueue, "_run", slow_to_exit)
    monkeypatch.setattr(ahead, "_EXIT_SECONDS", 10)
    for _ in ts.make_loader(opened(path), SIZE):
        [thread] = readers()
        break
    assert not os.path.exists(f"/proc/self/task/{thread.native_id}")


@pytest.fixture
def makers(monkeypatch):
    """The name of the thread that made each chunk of batches."""
    log, rows = [], Buffer.rows

    def logged(*arguments):
        log.append(threading.current_thread().name)
        return rows(*arguments)

    monkeypatch.setattr(Buffer, "rows", logged)
    return log


@every_order
def test_the_thread_makes_the_batches_only_while_the_loop_has_a_step(path, make, makers, clock):
    """The thread always makes the first chunk, since the loop's pace isn't known yet."""
    loader, got = make(opened(path, fits=True)), []
    list(loader)  # The first epoch brings the dataset into memory.
    makers.clear()
    expected = list(map(checked, loader))
    assert [name for name, _ in groupby(makers)] == [READER, MAIN]
    makers.clear()
    loader.set_epoch(1)
    for batch in loader:
        got.append(checked(batch))
        clock.now += 100 * SHORTEST_STEP_SECONDS
    assert got == expected and set(makers) == {READER}


@pytest.mark.parametrize("order", ["shuffled", "stream"])
def test_the_thread_reads_every_buffer_of_a_loop_without_a_step(path, order, reads, clock):
    """Each thread has its own heap, so buffers that two threads read would take twice the room."""
    loader = ORDERS[order](opened(path, fits=True))
    reads.clear()
    assert sum(map(len, loader)) == COUNT
    assert {thread.name for _, thread in reads} == {READER}


@every_order
def test_the_thread_makes_every_batch_whose_blocks_come_and_go(tmp_path, make, makers, clock):
    """Blocks are decoded when batches are made of them, and must stay in one heap as well."""
    with ts.TraceWriter(tmp_path) as writer:
        writer.add_arrays({"t": np.zeros(600, "f4")}, {"x": np.ones((600, 2000), "f4")})
    assert sum(map(len, make(ts.OfflineDataset(tmp_path, memory_limit="5MB")))) == 600
    assert set(makers) == {READER}


@every_order
def test_a_loop_without_a_step_gets_an_error_at_its_batch(path, make, reads, clock, monkeypatch):
    expected = list(map(checked, make(opened(path))))
    fail_at(monkeypatch, list(dict(reads))[-1])
    got = []
    with pytest.raises(OSError, match="the disk failed"):
        got.extend(map(checked, make(opened(path))))
    assert got and got == expected[: len(got)]


def test_tensors_made_ahead_in_inference_mode_can_be_trained_on(path, clock):
    batches = iter(ts.make_loader(opened(path), 2))
    for _ in range(300):
        with torch.inference_mode():
            batch = next(batches)
        assert not batch["t"].is_inference()


def test_kept_traces_decode_only_the_columns_in_use_and_need_no_disk(tmp_path, monkeypatch):
    with ts.TraceWriter(tmp_path) as writer:
        for length in range(1, 30):
            latents = {f"z{n}": np.full(7, length, "f4") for n in range(length)}
            writer.add_arrays(latents, {"x": np.zeros((7, 200), "f4")})
    loader, decoded, decode = ts.make_loader(ts.OfflineDataset(tmp_path), 16), set(), Block.decode

    def noted(block, column):
        decoded.add(column)
        return decode(block, column)

    def epoch():
        latents = [sub.latents() for batch in loader for sub in batch.sub_batches]
        assert all((each == each.shape[1]).all() for each in latents)
        return [each.shape for each in latents]

    monkeypatch.setattr(Block, "decode", noted)
    first = epoch()
    assert decoded == {columns.STRUCTURE, columns.LATENTS}
    monkeypatch.delattr(Shelf, "records")
    loader.set_epoch(0)
    assert epoch() == first


@every_order
@pytest.mark.parametrize("fits", [True, False])
def test_changing_a_batch_changes_nothing_else(path, make, fits):
    loader = make(opened(path, fits))
    for _ in range(3):
        for batch in loader:
            for tensor in batch["t"], batch["x"], batch.sub_batches[0].latents():
                tensor.fill_(0.5)
            batch.indices.fill(0)
            checked(batch)


@every_order
def test_a_dataset_that_fits_is_read_once(path, make, reads):
    dataset = opened(path, fits=True)
    loader, other = make(dataset), make(opened(path))
    reads.clear()
    epochs = [[checked(batch) for batch in loader] for _ in range(3)]
    assert set(Counter(block for block, _ in reads).values()) == {1}
    assert epochs[0] != epochs[1] and sum(map(len, epochs[2])) == COUNT
    blocks = len(reads)
    for _ in range(2):
        assert sum(map(len, other)) == COUNT
    assert len(reads) > 2.5 * blocks


def test_parts_share_what_is_kept_and_closing_frees_it(path, reads):
    dataset = opened(path, fits=True)
    loaders = [ts.make_loader(part, SIZE) for part in dataset.split([0.5, 0.5])]
    reads.clear()
    seen = [t for pair in zip(*loaders) for batch in pair for t in batch["t"].tolist()]
    assert len(set(seen)) == len(seen) > COUNT * 0.9
    assert set(Counter(block for block, _ in reads).values()) == {1}
    dataset.close()
    blocks = len(reads)
    list(loaders[0])
    assert len(reads) > 1.9 * blocks


def test_a_dataset_that_only_seems_to_fit_is_not_kept(tmp_path, reads):
    with ts.TraceWriter(tmp_path, num_traces_per_file=1000) as writer:
        for count, width in (5000, 1), (1000, 1000):
            writer.add_arrays({"t": np.zeros(count, "f4")}, {"x": np.ones((count, width), "f4")})
    dataset = ts.OfflineDataset(tmp_path, memory_limit="2MB")
    list(ts.make_loader(dataset[:1000], SIZE))
    list(ts.make_loader(dataset, SIZE))
    reads.clear()
    list(ts.make_loader(dataset[:1000], SIZE))
    assert reads


@every_order
def test_an_error_comes_after_the_batches_before_it(path, make, reads, monkeypatch):
    """The last block to be read fails. A loop that resumes there must fail at once."""
    loader, states = make(opened(path)), []
    reads.clear()
    expected = [(checked(batch), states.append(loader.state_dict()))[0] for batch in loader]
    fail_at(monkeypatch, list(dict(reads))[-1])
    loader, got = make(opened(path)), []
    with pytest.raises(OSError, match="the disk failed"):
        got.extend(map(checked, loader))
    assert got and got == expected[: len(got)] and not readers()
    assert loader.state_dict() == states[len(got) - 1]
    resumed = make(opened(path))
    resumed.load_state_dict(loader.state_dict())
    with pytest.raises(OSError, match="the disk failed"):
        next(iter(resumed))


@every_order
@pytest.mark.parametrize("fits", [True, False])
def test_damage_is_reported_in_the_loop_at_its_batch(path, tmp_path, make, fits):
    damaged, reports = copy(path, tmp_path), []
    flip_record(shelves(damaged)[3], "data/1")
    note = lambda error: reports.append(threading.current_thread())  # noqa: E731
    loader = make(opened(damaged, fits, on_damage=note))
    for _ in range(2):
        skipped = []
        for batch in loader:
            assert reports == [threading.current_thread()] * bool(batch.skipped)
            skipped.append(batch.skipped)
            checked(batch)
            reports.clear()
        assert 0 < sum(skipped) < 1000
    loader, sound = make(opened(damaged, fits)), []
    loader.set_epoch(1)
    with pytest.raises(ts.CorruptDatasetError, match=shelves(damaged)[3].name):
        sound.extend(loader)
    assert len(sound) == np.flatnonzero(skipped)[0]


@every_order
def test_a_forked_child_can_finish_the_loop(path, make):
    expected, batches = list(map(checked, make(opened(path)))), iter(make(opened(path)))
    for done in range(10, 120, 35):
        list(islice(batches, 10 if done == 10 else 35))
        assert in_child(lambda: list(map(checked, batches))) == expected[done:]
    assert list(map(checked, batches)) == expected[115:]


def test_short_epochs_of_an_endless_stream_read_each_buffer_once(path, reads):
    def first_batches(steps_per_epoch, epochs):
        stream = ts.TraceStream(opened(path), SIZE, steps_per_epoch=steps_per_epoch)
        reads.clear()
        return [checked(batch) for _ in range(epochs) for batch in stream], len(reads)

    (whole, once), (short, blocks) = first_batches(100, 1), first_batches(5, 20)
    assert short == whole and blocks <= once * 1.1


def test_a_program_may_end_or_leave_its_main_thread_within_a_loop(raw_path):
    program = f"""if True:
        import threading, tracestore as ts
        loader = lambda: ts.make_loader(ts.OfflineDataset({str(raw_path)!r}, memory_limit=9999), 5)
        def train():
            threading.main_thread().join()
            print(sum(map(len, loader())))
        left = iter(loader())
        next(left), next(left)
        threading.Thread(target=train).start()
    """
    result = python("-c", program)
    assert (result.stdout.strip(), result.stderr) == (str(len(ts.OfflineDataset(raw_path))), "")


@pytest.mark.parametrize("function", ["transform", "map"])
def test_the_traceback_of_a_function_keeps_no_thread(path, function):
    def fail(_):
        raise ZeroDivisionError

    if function == "map":
        loader = ts.make_loader(ts.TraceStream(opened(path), SIZE).map(fail), device="cpu")
    else:
        loader = ts.make_loader(opened(path), SIZE, transform=fail)
    with pytest.raises(ZeroDivisionError) as caught:
        list(loader)
    assert caught.tb and not readers()


def test_an_interrupt_while_the_thread_starts_ends_it(path, monkeypatch):
    start = threading.Thread.start

    def interrupted(thread):
        start(thread)
        raise KeyboardInterrupt

    monkeypatch.setattr(threading.Thread, "start", interrupted)
    with pytest.raises(KeyboardInterrupt):
        list(ts.make_loader(opened(path), SIZE))
    assert not readers()


@pytest.mark.parametrize("appends", [5, 6, 7, 23, 25, 60])
def test_an_interrupt_within_a_block_leaves_later_epochs_right(path, monkeypatch, appends):
    """With workers, or an endless `select`, blocks are decoded in the thread that gets Ctrl-C."""
    dataset, append, calls = opened(path, fits=True), GrowingColumn.append, []

    def interrupted(*arguments):
        append(*arguments)
        calls.append(None)
        if len(calls) == appends:
            raise KeyboardInterrupt

    monkeypatch.setattr(GrowingColumn, "append", interrupted)
    with pytest.raises(KeyboardInterrupt):
        list(ts.make_loader(dataset, SIZE))
    batches = ts.make_loader(dataset, SIZE, seed=1)
    assert sorted(index for batch in batches for index in checked(batch)) == list(range(COUNT))


def peak_bytes(loader, keys, steps, monkeypatch):
    """The most that is allocated in a loop that then lets the thread get as far ahead as it may."""
    is_idle, has_room = threading.Event(), ahead._ReadyQueue._has_room

    def noted(queue):
        if answer := has_room(queue):
            is_idle.clear()
        else:
            is_idle.set()
        return answer

    monkeypatch.setattr(ahead._ReadyQueue, "_has_room", noted)
    tracemalloc.start()
    try:
        batches = iter(loader)
        for batch in islice(batches, steps):
            assert all(len(batch[key]) == len(batch) for key in keys)
        while readers() and not is_idle.wait(0.01):
            pass
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_many_sparse_observations_made_ahead_stay_within_the_limit(tmp_path, monkeypatch):
    images = {f"x{number}": np.zeros((300, 4096), "f4") for number in range(30)}
    with ts.TraceWriter(tmp_path) as writer:
        writer.add_arrays({"t": np.zeros(300, "f4")}, images)
    loader = ts.make_loader(ts.OfflineDataset(tmp_path, memory_limit=16 << 20), 2)
    assert peak_bytes(loader, images, 70, monkeypatch) < 16 << 20


def test_blocks_and_objects_of_small_batches_stay_within_the_limit(tmp_path, monkeypatch):
    x = np.random.default_rng(0).random((40_000, 32), "f4")
    with ts.TraceWriter(tmp_path) as writer:
        writer.add_arrays({"t": x[:, 0]}, {"x": x})
    dataset = ts.OfflineDataset(tmp_path, memory_limit=4 << 20)
    assert peak_bytes(ts.make_loader(dataset, 1), ["t", "x"], 1500, monkeypatch) < 4 << 20
    # The cache is full as well, and its blocks have their stored form beside the decoded one.
    assert peak_bytes(ts.make_loader(dataset, 8, mix=8), ["x"], 200, monkeypatch) < 16 << 20


def test_rows_that_consist_of_small_cells_are_not_held_twice(tmp_path, monkeypatch):
    x = np.random.default_rng(0).random((20_000, 120), "f4")
    with ts.TraceWriter(tmp_path) as writer:
        writer.add_arrays({"t": x}, {"x": x})
    loader = ts.make_loader(ts.OfflineDataset(tmp_path, memory_limit=16 << 20), 256)
    assert peak_bytes(loader, ["t", "x"], None, monkeypatch) < 14 << 20


def test_rare_traces_with_many_or_huge_observations_take_little_memory(tmp_path, monkeypatch):
    t = np.zeros(20_000, "f4")
    many = {f"x{number}": np.ones((1, 512), "f4") for number in range(200)}
    huge = {"x": np.random.default_rng(0).random((1, 250_000), "f4")}
    for name, observations in ("many", many), ("huge", huge):
        with ts.TraceWriter(tmp_path / name) as writer:
            writer.add_arrays({"t": t[:1]}, observations)
            writer.add_arrays({"t": t, "u": t}, {"y": t})
        loader = ts.make_loader(ts.OfflineDataset(tmp_path / name), 1000)
        assert peak_bytes(loader, ["t"], None, monkeypatch) < 20 << 20


def test_tensors_that_the_loop_stops_asking_for_are_freed(tmp_path, clock):
    with ts.TraceWriter(tmp_path) as writer:
        writer.add_arrays({"t": np.zeros(100, "f4")}, {"x": np.zeros((100, 100_000), "f4")})
    batches = iter(ts.make_loader(ts.OfflineDataset(tmp_path), 2))
    tracemalloc.start()
    try:
        assert next(batches)["x"].shape == (2, 100_000)
        assert sum(map(len, batches)) == 98
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


class PreemptedError(Exception):
    """What a signal handler may raise, at any point of the main thread."""


@pytest.mark.parametrize(
    ("owner", "method", "limit"), [(BatchDecoder, "plain", "256MB"), (Shelf, "records", 1)]
)
def test_an_error_in_the_loops_own_thread_is_never_delayed(
    path, clock, monkeypatch, owner, method, limit
):
    """The loop's own thread reads blocks only if there is no room to keep any."""
    original, got, raised_after = getattr(owner, method), [], []

    def interrupted(*arguments, **options):
        if len(got) > 30 and not raised_after and threading.current_thread().name == MAIN:
            raised_after.append(len(got))
            raise PreemptedError
        return original(*arguments, **options)

    monkeypatch.setattr(owner, method, interrupted)
    with pytest.raises(PreemptedError):
        got.extend(map(checked, ts.make_loader(ts.OfflineDataset(path, memory_limit=limit), SIZE)))
    assert raised_after == [len(got)]


def test_a_dataset_stays_in_memory_although_its_first_rows_are_short(tmp_path, reads):
    with ts.TraceWriter(tmp_path) as writer:
        for width in 500, 3000:
            x = np.random.default_rng(0).integers(1, 5, (1500, width)).astype("f4")
            writer.add_arrays({"t": np.zeros((1500, width // 500), "f4")}, {"x": x})
    dataset = ts.OfflineDataset(tmp_path, memory_limit="32MB")
    for part in dataset[:200], dataset, dataset, dataset:
        reads.clear()
        assert sum(len(batch.padded("x")[0]) for batch in ts.make_loader(part, SIZE)) == len(part)
    assert not reads
