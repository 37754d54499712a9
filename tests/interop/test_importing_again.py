"""Importing files of which the destination holds an earlier version."""

import contextlib
import gzip
import json

import numpy as np
import pytest
from scipy.stats import qmc

import tracestore as ts
from tests.flaky_server import serving
from tests.interop.test_webdataset_import import classes, encoded, pack, values
from tests.support import shelves
from tracestore.interop.arrays import importer
from tracestore.jobs import lifecycle

TABLE = np.random.default_rng(0).normal(size=(120, 2))


def save(path, table):
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".csv":
        np.savetxt(path, table, delimiter=",", header="z,y", comments="")
    elif path.suffix == ".npz":
        np.savez(path, z=table[:, 0], y=table[:, 1])
    else:
        cells = ((n, name, value) for n, row in enumerate(table) for name, value in zip("zy", row))
        pack(path, {f"{n}.{name}.npy": encoded(np.save, value) for n, name, value in cells})
    return path


def rows(dataset):
    return np.stack(list(dataset.stack(["z", "y"]).values()), axis=1).tolist()


def as_released(patch):
    """Makes plans as the last release did, which said nothing of their files."""
    new_plan = lifecycle.new_plan

    def plain(found, kind, identity, parts, options, metadata):
        options = {name: value for name, value in options.items() if name != "files"}
        return new_plan(found, kind, identity, parts, options, metadata)

    patch.setattr(lifecycle, "new_plan", plain)


@pytest.mark.parametrize("suffix", [".csv", ".npz", ".tar"])
@pytest.mark.parametrize("renamed", [False, True])
def test_a_grown_file_adds_only_its_new_rows(tmp_path, monkeypatch, suffix, renamed):
    monkeypatch.setattr(importer, "_PART_ROWS", 40)
    for count in (50, 51, 51, 120, 120, 51, 50):
        path = save(tmp_path / f"runs{count if renamed else ''}{suffix}", TABLE[:count])
        dataset = ts.import_dataset(path, tmp_path / "out", latents="z")
        assert rows(dataset) == TABLE[: max(count, len(dataset))].tolist()
    assert len({trace.id for trace in dataset}) == 120


def test_files_of_a_folder_grow_side_by_side(tmp_path):
    for count in (1, 20, 30):
        save(tmp_path / "in/a.csv", TABLE[:count]), save(tmp_path / "in/b.csv", TABLE[60:][:count])
        dataset = ts.import_dataset(tmp_path / "in", tmp_path / "out")
    assert sorted(rows(dataset)) == sorted([*TABLE[:30].tolist(), *TABLE[60:90].tolist()])


def test_a_few_whole_numbers_grow_too(tmp_path):
    for count in (2, 3):
        path = save(tmp_path / "runs.csv", np.arange(6).reshape(3, 2)[:count])
        assert len(ts.import_dataset(path, tmp_path / "out")) == count


def test_the_new_rows_are_resumed_and_restored(tmp_path, monkeypatch):
    monkeypatch.setattr(importer, "_PART_ROWS", 40)
    path, out = save(tmp_path / "runs.csv", TABLE[:50]), tmp_path / "out"
    ts.import_dataset(path, out)
    old = shelves(out)

    def stop(done, total):
        if len(shelves(out)) > len(old):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ts.import_dataset(save(path, TABLE), out, progress=stop)
    assert rows(ts.import_dataset(path, out)) == TABLE.tolist()
    min({*shelves(out)} - {*old}).unlink()
    assert rows(ts.import_dataset(path, out)) == TABLE.tolist()


def test_the_same_rows_in_other_bytes_add_nothing(tmp_path):
    path = save(tmp_path / "runs.csv", TABLE)
    ts.import_dataset(path, tmp_path / "out")
    (tmp_path / "runs.csv.gz").write_bytes(gzip.compress(path.read_bytes()))
    assert len(ts.import_dataset(tmp_path / "runs.csv.gz", tmp_path / "out")) == 120


@pytest.mark.parametrize("suffix", [".csv", ".npz", ".tar"])
@pytest.mark.parametrize("row", [0, 60, 119, None])
def test_a_corrected_file_is_refused(tmp_path, monkeypatch, suffix, row):
    monkeypatch.setattr(importer, "_PART_ROWS", 40)
    path, corrected = save(tmp_path / f"runs{suffix}", TABLE), TABLE.copy()
    ts.import_dataset(path, tmp_path / "out")
    if row is None:
        corrected = np.delete(corrected, 3, axis=0)
    else:
        corrected[row, 1] = 7
    with pytest.raises(ts.JobConflictError, match=f"another version of .*runs{suffix}"):
        ts.import_dataset(save(path, corrected), tmp_path / "out")
    assert rows(ts.OfflineDataset(tmp_path / "out")) == TABLE.tolist()


def test_a_shard_that_the_last_release_imported_is_compared(tmp_path, monkeypatch):
    path, corrected = save(tmp_path / "runs.tar", TABLE), TABLE.copy()
    with monkeypatch.context() as patch:
        as_released(patch)
        ts.import_dataset(path, tmp_path / "out")
    assert len(ts.import_dataset(path, tmp_path / "out")) == 120
    corrected[60] = 7
    with pytest.raises(ts.JobConflictError, match="another version"):
        ts.import_dataset(save(path, corrected), tmp_path / "out")


def test_an_import_that_stopped_at_a_bad_sample_goes_on_once_it_is_corrected(tmp_path):
    pack(tmp_path / "in/a.tar", classes(range(3)))
    pack(tmp_path / "in/b.tar", classes(range(3, 200)) | {"100.cls": b"1x0"})
    with pytest.raises(ts.CorruptDatasetError, match="100.cls"):
        ts.import_dataset(tmp_path / "in", tmp_path / "out")
    pack(tmp_path / "in/b.tar", classes(range(3, 200)))
    for _ in range(2):
        assert values(ts.import_dataset(tmp_path / "in", tmp_path / "out")) == list(range(200))


def test_other_traces_are_appended_however_alike_they_begin(tmp_path):
    random, count = np.random.default_rng(0), 0
    for _ in range(3):  # One name, and a reference point first.
        table = np.r_[TABLE[:1], random.normal(size=(9, 2))]
        dataset = ts.import_dataset(save(tmp_path / "runs.csv", table), tmp_path / "out")
    assert len(dataset) == 30
    for size in range(20, 28):
        rare = random.random((size, 2)) < 0.02
        dataset = ts.import_dataset(save(tmp_path / f"{size}.csv", rare), tmp_path / "discrete")
        assert len(dataset) == (count := count + size)


@pytest.mark.parametrize("suffix", [".csv", ".tar"])
def test_a_sorted_dataset_takes_only_new_files(tmp_path, suffix):
    old, new = save(tmp_path / f"a{suffix}", TABLE[:50]), save(tmp_path / f"b{suffix}", TABLE[60:])
    ts.import_dataset(old, tmp_path / "raw")
    ts.sort_dataset(tmp_path / "raw", tmp_path / "out")
    for count in (50, 60):
        with pytest.raises(ts.JobConflictError, match=f"a sort in .* already holds .*a{suffix}"):
            ts.import_dataset([new, save(old, TABLE[:count])], tmp_path / "out")
    for _ in range(2):
        assert len(ts.import_dataset(new, tmp_path / "out")) == 110


def test_exported_traces_do_not_join_their_sorted_originals(raw_path, tmp_path):
    shards = ts.export_dataset(raw_path, tmp_path / "shards")
    ts.sort_dataset(raw_path, tmp_path / "out")
    with pytest.raises(ts.JobConflictError, match="a sort in .* already holds"):
        ts.import_dataset(shards, tmp_path / "out")


def test_a_plan_does_not_name_its_files(tmp_path):
    ts.import_dataset(save(tmp_path / "secret.csv", TABLE), tmp_path / "out")
    [plan] = (tmp_path / "out").glob("*.plan.json")
    assert "secret" not in json.dumps(json.loads(plan.read_text()))


@pytest.mark.parametrize("order", [1, -1])
def test_a_file_and_the_export_of_its_traces_are_not_both_stored(tmp_path, order):
    path = save(tmp_path / "runs.csv", TABLE)
    [exported] = ts.export_dataset(ts.import_dataset(path, tmp_path / "raw"), tmp_path / "shards")
    first, second = [path, exported][::order]
    ts.import_dataset(first, tmp_path / "out")
    with contextlib.suppress(ts.JobConflictError):
        ts.import_dataset(second, tmp_path / "out")
    assert rows(ts.OfflineDataset(tmp_path / "out")) == TABLE.tolist()


@pytest.mark.parametrize("name", ["{}/runs.npz", "runs{}.npz"])
def test_replicates_of_one_design_with_discrete_outcomes_are_appended(tmp_path, name):
    random, design, tables = np.random.default_rng(0), np.linspace(-9, 9, 400), []
    for number in range(3):
        tables.append(np.c_[design, random.random(400) < 1 / (1 + np.exp(-design))])
        path = save(tmp_path / name.format(number), tables[-1])
        dataset = ts.import_dataset(path, tmp_path / "out", latents="z")
    assert rows(dataset) == np.concatenate(tables).tolist()
    tables[-1][200, 1] = 7
    with pytest.raises(ts.JobConflictError, match="another version"):
        ts.import_dataset(save(path, tables[-1]), tmp_path / "out", latents="z")


def test_a_replicate_of_a_sorted_design_is_appended(tmp_path):
    table = np.c_[TABLE[:, 0], np.zeros(120)]
    ts.import_dataset(save(tmp_path / "a.npz", table), tmp_path / "raw", latents="z")
    ts.sort_dataset(tmp_path / "raw", tmp_path / "out")
    grown = save(tmp_path / "a.npz", np.r_[table, TABLE[:1]])
    with pytest.raises(ts.JobConflictError, match="a sort in"):
        ts.import_dataset(grown, tmp_path / "out", latents="z")
    table[::5, 1] = 1
    dataset = ts.import_dataset(save(tmp_path / "b.npz", table), tmp_path / "out", latents="z")
    assert len(dataset) == 240


def test_runs_that_begin_alike_by_chance_lose_no_rows(tmp_path):
    rare = np.zeros((50, 2))
    rare[40] = 1
    ts.import_dataset(save(tmp_path / "a/runs.csv", rare[:30]), tmp_path / "out")
    with pytest.raises(ts.JobConflictError, match="If they are different runs"):
        ts.import_dataset(save(tmp_path / "b/runs.csv", rare), tmp_path / "out")


def test_a_short_run_of_a_model_with_few_outcomes_is_appended(tmp_path):
    table = np.random.default_rng(0).integers(0, 3, (40, 2)).astype(float)
    ts.import_dataset(save(tmp_path / "a/runs.csv", table), tmp_path / "out")
    dataset = ts.import_dataset(save(tmp_path / "b/runs.csv", table[5:6]), tmp_path / "out")
    assert rows(dataset) == [*table.tolist(), *table[5:6].tolist()]


RUNS = np.random.default_rng(1).normal(size=(600, 2))
FRESH = np.random.default_rng(2).normal(size=(600, 2))
LATE, MOST = np.arange(600)[:, None] >= 400, np.arange(600)[:, None] % 5 > 0
#: What a file may become under any name.
COPIES = {
    "other units": RUNS * [1, 1000] + [0, 273.15],
    "fewer digits": RUNS.round(3),
    "single precision": RUNS.astype("f4"),
    "most outcomes made again": np.where(MOST & [False, True], FRESH, RUNS),
    "the last third made again": np.where(LATE, FRESH, RUNS),
    "rounded, corrected and grown": np.r_[RUNS[:9], FRESH[:1], RUNS[10:], FRESH].round(4),
}
#: What only its place gives away.
REWRITES = {
    "all outcomes made again": np.c_[RUNS[:, 0], FRESH[:, 1]],
    "all parameters corrected": np.c_[np.exp(RUNS[:, 0]), RUNS[:, 1]],
    "all in other units": RUNS * 1000,
    "all from another origin": RUNS + 273.15,
    "shuffled": np.random.default_rng(0).permutation(RUNS),
    "without its start": RUNS[450:],
    "filtered and corrected": np.c_[RUNS[:, 0], FRESH[:, 1]][RUNS[:, 0] > 0],
    "new rows first": np.r_[FRESH, RUNS],
}


@pytest.mark.parametrize(
    ("change", "name"), [*((c, "fixed") for c in COPIES), *((c, "runs") for c in COPIES | REWRITES)]
)
def test_a_heavily_corrected_file_is_refused(tmp_path, change, name):
    for number, latents in enumerate([["z"], []]):
        out = tmp_path / str(number)
        ts.import_dataset(save(tmp_path / "runs.npz", RUNS), out, latents=latents)
        path = save(tmp_path / f"{name}.npz", (COPIES | REWRITES)[change])
        with pytest.raises(ts.JobConflictError, match=f"another version of .*{name}.npz"):
            ts.import_dataset(path, out, latents=latents)


@pytest.mark.parametrize("suffix", [".csv", ".tar"])
def test_a_correction_of_the_rows_that_a_file_had_gained_is_refused(tmp_path, suffix):
    for count in (50, 120):
        ts.import_dataset(save(tmp_path / f"runs{suffix}", TABLE[:count]), tmp_path / "out")
    path = save(tmp_path / f"runs{suffix}", np.r_[TABLE[:50], FRESH[:70]])
    with pytest.raises(ts.JobConflictError, match="another version"):
        ts.import_dataset(path, tmp_path / "out")


@pytest.mark.parametrize("share", [0.01, 0.4])
def test_a_corrected_file_of_discrete_values_is_refused(tmp_path, share):
    table = (RUNS > 0.5).astype(float)
    ts.import_dataset(save(tmp_path / "runs.csv", table), tmp_path / "out")
    table[: int(share * 600), 1] = FRESH[: int(share * 600), 1] > 0
    with pytest.raises(ts.JobConflictError, match="another version"):
        ts.import_dataset(save(tmp_path / "runs.csv", table), tmp_path / "out")


@pytest.mark.parametrize(
    "simulate",
    [
        lambda random: random.normal(size=(300, 2)),
        lambda random: random.normal(size=(300, 2)).round(1),
        lambda random: np.sort(random.normal(size=(300, 2)), axis=0),
        lambda random: random.integers(0, 3, (300, 2)),
        lambda random: random.random((300, 2)) < 0.03,
        lambda random: np.c_[np.arange(300), random.normal(size=300)],
        lambda random: np.c_[np.arange(300), random.integers(0, 2, 300)],
        lambda random: np.c_[np.arange(300) % 10 / 9, random.normal(size=300)],
        lambda random: random.standard_cauchy((300, 2)) ** 5,
        lambda random: np.c_[np.full(300, np.pi), random.normal(size=300)],
        lambda random: np.r_[RUNS[:5], random.normal(size=(295, 2))],
    ],
)
def test_a_file_that_each_run_overwrites_is_appended(tmp_path, simulate):
    for seed in range(4):
        path = save(tmp_path / "runs.npz", simulate(np.random.default_rng(seed + 9)))
        assert len(ts.import_dataset(path, tmp_path / "out")) == 300 * (seed + 1)


@pytest.mark.parametrize(
    "outcome",
    [
        lambda noise: RUNS[:, 0] + noise / 1000,
        lambda noise: (RUNS[:, 0] + noise / 50).round(2),
        lambda noise: np.maximum(RUNS[:, 0] + noise, 0),
        lambda noise: np.where(RUNS[:, 0] > 0, np.nan, noise),
        lambda noise: (100 * RUNS[:, 0] + noise).round(),
    ],
)
@pytest.mark.filterwarnings("ignore:.*values are NaN")
def test_replicates_of_one_design_are_appended_under_their_own_names(tmp_path, outcome):
    for seed in range(3):
        table = np.c_[RUNS[:, 0], outcome(np.random.default_rng(seed).normal(size=600))]
        path = save(tmp_path / f"{seed}/runs.npz", table)
        assert len(ts.import_dataset(path, tmp_path / "out", latents="z")) == 600 * (seed + 1)


def test_the_next_stretch_of_a_grid_is_appended(tmp_path):
    for number in range(3):
        z = np.linspace(number, number + 1, 99, endpoint=False)
        path = save(tmp_path / "runs.npz", np.c_[z, 2 * z])
        assert len(ts.import_dataset(path, tmp_path / "out", latents="z")) == 99 * (number + 1)


def test_a_shard_at_a_url_is_recognized_by_all_its_bytes(tmp_path):
    corrected = TABLE.copy()
    corrected[60, 1] = 7
    with serving(tmp_path) as server:
        save(tmp_path / "runs.tar", TABLE)
        for _ in range(2):
            assert len(ts.import_dataset(f"{server.url}/runs.tar", tmp_path / "out")) == 120
        save(tmp_path / "runs.tar", corrected)
        with pytest.raises(ts.JobConflictError, match="another version"):
            ts.import_dataset(f"{server.url}/runs.tar", tmp_path / "out")


def test_shards_that_begin_and_end_alike_are_no_copies(tmp_path):
    edge = b"-" * 70_000
    for n in range(2):
        pack(tmp_path / f"{n}/a.tar", {"0.a.txt": edge, "0.cls": b"%d" % n, "0.z.txt": edge})
    for _ in range(2):
        dataset = ts.import_dataset(tmp_path / "[01]/a.tar", tmp_path / "out")
        assert values(dataset) == [0, 1] and dataset[0].id != dataset[1].id


@pytest.mark.parametrize("suffix", [".csv", ".npz", ".tar"])
@pytest.mark.parametrize("count", [50, 119])
def test_snapshots_of_one_job_are_not_imported_together(tmp_path, suffix, count):
    save(tmp_path / f"in/a{suffix}", TABLE), save(tmp_path / f"in/b{suffix}", TABLE[:count])
    with pytest.raises(ts.JobConflictError, match=f"a{suffix} begins with all .*b{suffix}; leave"):
        ts.import_dataset(tmp_path / "in", tmp_path / "out")
    save(tmp_path / f"in/b{suffix}", np.r_[TABLE[:20], FRESH[:30]])
    assert len(ts.import_dataset(tmp_path / "in", tmp_path / "out")) == 170


@pytest.mark.parametrize(
    "design",
    [
        lambda number, random: number + RUNS[:, 0],
        lambda number, random: qmc.Halton(2, seed=0).random(1536)[512 * number :][:512],
        lambda number, random: np.c_[np.arange(600) % 10, random.normal(size=600)],
        lambda number, random: np.c_[np.arange(600) % 20 / 19, number + np.arange(600) // 20 / 30],
    ],
    ids=["a sweep of the range", "the next quasi-random points", "a cycle", "more of a grid"],
)
def test_other_parameters_with_new_outcomes_may_overwrite_a_file(tmp_path, design):
    for number in range(3):
        random = np.random.default_rng(number + 9)
        z = design(number, random)
        np.savez(tmp_path / "runs.npz", z=z, y=random.normal(size=len(z)))
        dataset = ts.import_dataset(tmp_path / "runs.npz", tmp_path / "out", latents="z")
    assert len(dataset) == 3 * len(z)


def test_replicates_with_rare_events_are_appended(tmp_path):
    for seed in range(3):
        table = np.c_[RUNS[:, 0], np.random.default_rng(seed).random(600) < 0.02]
        path = save(tmp_path / f"{seed}.npz", table)
        dataset = ts.import_dataset(path, tmp_path / "out", latents="z")
    assert len(dataset) == 1800
    table[20:25, 1] = 1
    with pytest.raises(ts.JobConflictError, match="another version"):
        ts.import_dataset(save(tmp_path / "fixed.npz", table), tmp_path / "out", latents="z")
