import itertools
import shutil
import tempfile
import tracemalloc
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tracestore as ts
from tests.jobs.rig import content, files, litter, numbered, quick, stamps, write
from tests.support import branching, imaging, python, shelves
from tracestore.jobs import lifecycle, merge
from tracestore.storage.shelf.reader import Shelf


def assert_sorted_from(dataset, *sources):
    traces = list(dataset)
    keys = [(trace.length_controlled, trace.structure_hash) for trace in traces]
    assert dataset.is_sorted and keys == sorted(keys)
    expected = [each for source in sources for each in content(ts.OfflineDataset(source))]
    assert sorted(content(traces)) == sorted(expected)


def stop_at(count):
    def progress(done, total):
        if done >= count:
            raise KeyboardInterrupt

    return progress


@pytest.fixture(scope="module")
def wide_path(tmp_path_factory):
    """16 MB in 20 shelves of several blocks, each of which holds every structure."""
    path = tmp_path_factory.mktemp("wide")
    generator = torch.Generator().manual_seed(0)
    with ts.TraceWriter(path, num_traces_per_file=800) as writer:
        for address in "abcdefgh" * 20:
            writer.add_arrays({address: torch.rand(100, 250, generator=generator)})
    return path


@pytest.fixture
def blocks_read(monkeypatch):
    """How often each block's data was read."""
    counts, block = Counter(), Shelf.block

    def counting(shelf, number, keys_only=False):
        counts[shelf.location, number] += not keys_only
        return block(shelf, number, keys_only)

    monkeypatch.setattr(Shelf, "block", counting)
    return counts


_SHAPE = st.tuples(st.integers(0, 4), st.sampled_from("xy"), st.sampled_from([(), (2,), (0,)]))


@settings(max_examples=20)
@given(
    sources=st.lists(st.lists(_SHAPE, min_size=1, max_size=20), min_size=1, max_size=3),
    size_in=st.integers(2, 20),
    size_out=st.integers(3, 60),
    cut=st.integers(1, 20),
    memory=st.sampled_from([65536, "1GB"]),
)
def test_sort_is_a_permutation_in_order(sources, size_in, size_out, cut, memory):
    with tempfile.TemporaryDirectory() as folder:
        paths, counter = [Path(folder, str(n)) for n in range(len(sources))], itertools.count()
        for path, shapes in zip(paths, sources):
            write(path, (numbered(next(counter), *s) for s in shapes), num_traces_per_file=size_in)
        out, count = Path(folder, "out"), -(-next(counter) // size_out)
        options = {"num_traces_per_file": size_out, "memory_limit": memory}
        ts.sort_dataset(paths, out, begin_file_index=cut % count, **options)
        assert_sorted_from(ts.sort_dataset(paths, out, **options), *paths)
        assert len(shelves(out)) == count


def test_every_column_survives_and_the_source_is_unchanged(tmp_path):
    raw = ts.save_dataset(imaging, tmp_path / "raw", 40, 3, seed=0, prune=False, metadata={"a": 1})
    before = files(tmp_path / "raw"), stamps(tmp_path / "raw")
    dataset = ts.sort_dataset(tmp_path / "raw", tmp_path / "sorted", memory_limit=65536)
    originals = {trace.id: trace for trace in raw}
    for trace in dataset:
        original = originals.pop(trace.id)
        assert trace["label"] == original["label"]
        for key in ("spots", "image", "noise", "y", "ragged"):
            assert torch.equal(trace[key], original[key])
    assert not originals and dataset.metadata == {"a": 1}
    assert (files(tmp_path / "raw"), stamps(tmp_path / "raw")) == before


def test_the_files_are_the_same_however_the_work_is_done(raw_path, sorted_path, tmp_path):
    with ThreadPoolExecutor(3) as threads:
        ways = [{"workers": 3}, {"executor": threads}, {"memory_limit": "64KiB"}]
        for number, way in enumerate(ways):
            ts.sort_dataset(raw_path, tmp_path / str(number), num_traces_per_file=100, **way)
            assert files(tmp_path / str(number)) == files(sorted_path)


def test_workers_are_spawned_where_they_cannot_be_forked(
    raw_path, sorted_path, tmp_path, monkeypatch
):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    ts.sort_dataset(raw_path, tmp_path, num_traces_per_file=100, workers=2)
    assert files(tmp_path) == files(sorted_path)


def test_ties_do_not_depend_on_the_order_of_sources(tmp_path):
    a, b = tmp_path / "a", tmp_path / "b"
    ts.save_dataset(quick, a, 20, 6, seed=0)
    ts.save_dataset(quick, b, 21, 9, seed=1)
    merged = ts.sort_dataset([a, b], tmp_path / "ab", num_files=7)
    assert_sorted_from(merged, a, b)
    assert len(shelves(tmp_path / "ab")) == 7
    assert content(ts.sort_dataset([b, a], tmp_path / "ba")) == content(merged)
    assert content(ts.sort_dataset(tmp_path / "ab", tmp_path / "again")) == content(merged)


def test_file_ranges_agree_under_different_hash_seeds(raw_path, sorted_path, tmp_path):
    for seed, flag in (("1", "--begin-file-index"), ("2", "--end-file-index")):
        command = ["sort", raw_path, tmp_path, "--num-traces-per-file", 100, flag, 2]
        python("-m", "tracestore", *command, env={"PYTHONHASHSEED": seed})
    assert files(tmp_path) == files(sorted_path)
    assert len({trace.id for trace in ts.OfflineDataset(tmp_path)}) == 400


@pytest.mark.parametrize("memory", [65536, "1GB"])
def test_duplicates_are_refused_or_dropped(tmp_path, memory):
    sources = [tmp_path / "few", tmp_path / "many"]
    ts.save_dataset(quick, sources[0], 12, 1, seed=0)
    ts.save_dataset(quick, sources[1], 30, 4, seed=0)
    options = {"num_traces_per_file": 7, "memory_limit": memory}
    with pytest.raises(ts.JobConflictError, match="comes twice.*drop_duplicates"):
        ts.sort_dataset(sources, tmp_path / "out", **options)
    assert list((tmp_path / "out").iterdir()) == []
    options["drop_duplicates"] = True
    ts.sort_dataset(sources, tmp_path / "out", begin_file_index=2, **options)
    assert_sorted_from(ts.sort_dataset(sources, tmp_path / "out", **options), sources[1])


def test_two_models_under_one_seed_are_no_duplicates(tmp_path):
    for name, scale in (("a", 1.0), ("b", 2.0)):
        ts.save_dataset(quick, tmp_path / name, 5, args=(scale,), seed=0)
    assert len(ts.sort_dataset([tmp_path / "a", tmp_path / "b"], tmp_path / "out")) == 10


def test_a_small_memory_limit_takes_more_passes_and_holds(wide_path, tmp_path, monkeypatch):
    roomy = ts.sort_dataset(wide_path, tmp_path / "roomy", num_files=3)
    spills, write_shelf = [], merge.write_shelf
    monkeypatch.setattr(merge, "write_shelf", lambda *a: (spills.append(a[0]), write_shelf(*a)))
    tracemalloc.start()
    try:
        tight = ts.sort_dataset(wide_path, tmp_path / "tight", num_files=3, memory_limit="4MB")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert spills and peak < 4_000_000
    assert tight._store.fingerprint == roomy._store.fingerprint  # Of the shelves' checksums.
    sizes = [[s.stat().st_size for s in shelves(tmp_path / name)] for name in ("tight", "roomy")]
    assert sizes[0] == sizes[1]  # Records hold them, so a restored shelf must have the same.
    assert litter(tmp_path / "tight") == []


@pytest.mark.parametrize("num_files", [1, 60])
def test_each_block_is_read_once_however_many_files(wide_path, tmp_path, blocks_read, num_files):
    ts.sort_dataset(wide_path, tmp_path, num_files=num_files)
    assert set(blocks_read.values()) == {1}


def test_a_range_of_files_reads_only_its_own_blocks(wide_path, tmp_path, blocks_read):
    for first in range(0, 16, 2):
        ts.sort_dataset(
            wide_path, tmp_path, num_files=16, begin_file_index=first, end_file_index=first + 2
        )
    assert len(ts.OfflineDataset(tmp_path)) == 16_000
    assert sum(blocks_read.values()) < 2 * len(blocks_read)


def test_an_interrupted_sort_does_not_open_until_it_is_finished(raw_path, sorted_path, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        ts.sort_dataset(raw_path, tmp_path, num_traces_per_file=100, progress=stop_at(250))
    with pytest.raises(ts.IncompleteDatasetError, match=r"numbers 2-3"):
        ts.OfflineDataset(tmp_path)
    before = stamps(tmp_path)
    ts.sort_dataset(raw_path, tmp_path, num_traces_per_file=100)
    assert files(tmp_path) == files(sorted_path) and before.items() <= stamps(tmp_path).items()


def test_a_deleted_file_is_named_and_restored(raw_path, sorted_path, tmp_path):
    copy = shutil.copytree(sorted_path, tmp_path / "copy")
    (lost := shelves(copy)[2]).unlink()
    with pytest.raises(ts.IncompleteDatasetError, match=lost.name):
        ts.OfflineDataset(copy)
    ts.sort_dataset(raw_path, copy, num_traces_per_file=100)
    assert files(copy) == files(sorted_path)


def test_sorting_again_is_refused_or_replaces(raw_path, sorted_path, tmp_path):
    copy = shutil.copytree(sorted_path, tmp_path / "copy")
    with pytest.raises(ts.JobConflictError, match="other options.*overwrite"):
        ts.sort_dataset(raw_path, copy, num_traces_per_file=150)
    assert files(copy) == files(sorted_path)
    (copy / "notes.txt").write_text("mine")
    for size, count in ((150, 3), (100, 4), (150, 3)):
        assert len(ts.sort_dataset(raw_path, copy, num_traces_per_file=size, overwrite=True)) == 400
        assert len(shelves(copy)) == count and len(files(copy)) == count + 4
    assert content(ts.OfflineDataset(copy)) == content(ts.OfflineDataset(sorted_path))


def test_an_interrupted_overwrite_deletes_nothing_and_can_be_overwritten(raw_path, tmp_path):
    ts.save_dataset(quick, tmp_path, 5)
    before = stamps(tmp_path)
    with pytest.raises(ts.JobConflictError, match="already holds a dataset"):
        ts.sort_dataset(raw_path, tmp_path)
    with pytest.raises(KeyboardInterrupt):
        ts.sort_dataset(raw_path, tmp_path, num_files=4, overwrite=True, progress=stop_at(250))
    assert before.items() < stamps(tmp_path).items()
    with pytest.raises(ts.IncompleteDatasetError):
        ts.OfflineDataset(tmp_path)
    assert_sorted_from(ts.sort_dataset(raw_path, tmp_path, num_files=3, overwrite=True), raw_path)
    assert len(shelves(tmp_path)) == 3


def test_traces_appended_to_a_sorted_folder_are_seen(raw_path, sorted_path, tmp_path):
    copy = shutil.copytree(sorted_path, tmp_path / "copy")
    dataset = ts.save_dataset(branching, copy, 10, seed=1)
    assert len(dataset) == 410 and not dataset.is_sorted
    with pytest.raises(ts.JobConflictError, match="appended since"):
        ts.sort_dataset(raw_path, copy, num_traces_per_file=100)
    assert_sorted_from(ts.sort_dataset(copy, tmp_path / "again"), copy)


def test_a_source_that_grew_is_not_mixed_into_the_begun_sort(tmp_path):
    ts.save_dataset(quick, tmp_path / "raw", 10, seed=0)
    ts.sort_dataset(tmp_path / "raw", tmp_path / "out", num_files=2, end_file_index=1)
    ts.save_dataset(quick, tmp_path / "raw", 10, seed=1)
    with pytest.raises(ts.JobConflictError, match="other traces"):
        ts.sort_dataset(tmp_path / "raw", tmp_path / "out", num_files=2, begin_file_index=1)


def test_two_sorts_that_begin_at_once_never_add_up(raw_path, tmp_path, monkeypatch):
    def begin_second(path, plan):
        monkeypatch.undo()
        ts.sort_dataset(raw_path, tmp_path, num_files=2)
        return lifecycle.begin(path, plan)

    monkeypatch.setattr(lifecycle, "begin", begin_second)
    for _ in range(2):
        with pytest.raises(ts.JobConflictError):
            ts.sort_dataset(raw_path, tmp_path, num_files=3)
    with pytest.raises(ts.IncompleteDatasetError):
        ts.OfflineDataset(tmp_path)
    assert len(ts.sort_dataset(raw_path, tmp_path, num_files=3, overwrite=True)) == 400


def test_an_unfinished_source_is_sorted_only_on_request(tmp_path):
    ts.save_dataset(quick, tmp_path / "raw", 10, 5, seed=0, task=0, num_tasks=2)
    with pytest.raises(ts.IncompleteDatasetError):
        ts.sort_dataset(tmp_path / "raw", tmp_path / "out")
    assert len(ts.sort_dataset(tmp_path / "raw", tmp_path / "out", allow_incomplete=True)) == 5


def test_the_destination_cannot_be_the_source_under_any_name(raw_path, tmp_path):
    source = shutil.copytree(raw_path, tmp_path / "raw")
    (tmp_path / "alias").symlink_to(source)
    (tmp_path / "links").mkdir()
    for entry in source.iterdir():
        (tmp_path / "links" / entry.name).symlink_to(entry)
    for name in ("raw", "alias", "links/../raw", "links"):
        with pytest.raises(ValueError, match="destination"):
            ts.sort_dataset(tmp_path / name, source, overwrite=True)
    assert files(source) == files(raw_path)


@pytest.mark.parametrize(
    ("name", "message"),
    [("absent", "doesn't exist"), ("empty", "is empty"), (".", "isn't a tracestore dataset")],
)
def test_a_source_that_is_no_dataset_is_named(tmp_path, name, message):
    (tmp_path / "empty").mkdir()
    (tmp_path / "notes.txt").touch()
    with pytest.raises(ts.DatasetNotFoundError, match=message):
        ts.sort_dataset(tmp_path / name, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"source": []}, "no source"),
        ({"num_traces_per_file": 0}, "num_traces_per_file"),
        ({"num_files": -1}, "num_files"),
        ({"num_files": 401}, "only 400 traces"),
        ({"num_files": 2, "num_traces_per_file": 2}, "not both"),
        ({"num_files": 2, "begin_file_index": 2}, "files are 0 to 1"),
        ({"begin_file_index": 1, "end_file_index": 1}, "end_file_index"),
        ({"memory_limit": 512}, "in bytes"),
        ({"memory_limit": "lots"}, "such as 512MB"),
    ],
)
def test_bad_options_are_named_before_anything_is_written(raw_path, tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        ts.sort_dataset(**{"source": raw_path, "destination": tmp_path, **options})
    assert files(tmp_path) == {}
