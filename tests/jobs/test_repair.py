import json
import shutil

import pytest

import tracestore as ts
from tests.format import forge
from tests.format.make_sample import SAMPLE
from tests.storage.harm import contents, copy, flip, flip_record, read
from tests.support import branching, shelves
from tracestore.jobs.executors.engine import Engine
from tracestore.jobs.generate import generate as run_generate
from tracestore.simulate.runner import ModelRunner


def generate(path, seed=0, noise=0.1):
    return ts.save_dataset(branching, path, 30, 10, seed=seed, args=(noise,))


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A dataset, its sorted copy, and a twin with the same names and other traces."""
    folder = tmp_path_factory.mktemp("made")
    generate(folder / "raw")
    generate(folder / "twin", noise=0.2)
    ts.sort_dataset(folder / "raw", folder / "sorted", num_files=3)
    return folder


@pytest.fixture
def path(made, tmp_path):
    return copy(made / "raw", tmp_path)


def job_of(path):
    return shelves(path)[0].name[:16]


def remove(path, *patterns):
    for pattern in patterns:
        for file in path.glob(pattern):
            file.unlink()


def without_history(files):
    def kept(pairs):
        return {key: value for key, value in pairs if key not in ("history", "checksum")}

    return {
        name: json.loads(data, object_pairs_hook=kept) if name.endswith(".json") else data
        for name, data in files.items()
    }


def test_a_sound_dataset_is_left_as_it_is(made, path, cli):
    assert cli("repair", path).out == "ok: nothing needed repair\n"
    assert contents(path) == contents(made / "raw")


@pytest.mark.parametrize("name", ["raw", "sorted"])
@pytest.mark.parametrize(
    "lost", ["manifest.json", "*.plan.json", "*.done.json", "*.*.json", "*.json"]
)
@pytest.mark.parametrize("harm", ["remove", "flip"])
def test_records_are_rebuilt(name, lost, harm, made, tmp_path, cli):
    path = copy(made / name, tmp_path)
    for record in path.glob(lost):
        record.unlink() if harm == "remove" else flip(record, 100)
    done = cli("repair", path)
    assert done.status == 0 and "repaired:" in done.out
    rebuilt, original = contents(path), contents(made / name)
    if lost == "*.json":  # The shelves hold all but the history.
        rebuilt, original = without_history(rebuilt), without_history(original)
    assert rebuilt == original


@pytest.mark.parametrize("record", ["manifest.json", "*.plan.json", "*.done.json"])
@pytest.mark.parametrize("manifest", [True, False])
def test_a_record_of_a_twin_costs_no_shelf(record, manifest, made, path, cli):
    if not manifest:
        remove(path, "manifest.json")
    shutil.copy(foreign := next((made / "twin").glob(record)), path)
    assert foreign.name in cli("verify", path).out
    assert cli("repair", path).status == 0
    assert contents(path) == contents(made / "raw")


@pytest.mark.parametrize("name", ["raw", "sorted"])
@pytest.mark.parametrize("harm", [flip_record, lambda shelf: shelf.write_bytes(b"cut short")])
def test_a_damaged_shelf_is_set_aside_and_a_rerun_restores_it(name, harm, made, tmp_path, cli):
    path = copy(made / name, tmp_path)
    first, shelf, _ = shelves(path)
    inode = first.stat().st_ino
    for suffix in ("", ".2"):
        harm(shelf)
        damaged = shelf.read_bytes()
        done = cli("repair", path)
        assert done.status == 1 and f"{shelf.name} is missing, with 10 traces" in done.out
        assert (path / "set-aside" / f"{shelf.name}{suffix}").read_bytes() == damaged
        with pytest.raises(ts.IncompleteDatasetError, match=shelf.name):
            ts.OfflineDataset(path)
        generate(path) if name == "raw" else ts.sort_dataset(made / "raw", path, num_files=3)
        assert read(path) == read(made / name) and first.stat().st_ino == inode
        assert cli("verify", path).status == 0


def test_lost_records_and_a_lost_shelf(made, path, cli):
    remove(path, "*.json", "*2.sqlite")
    done = cli("repair", path)
    assert done.status == 1 and "1 of 3 shelves are missing (numbers 2)" in done.out
    assert list(generate(path)) == read(made / "raw")


def test_lost_records_and_a_shelf_of_a_twin(made, path, cli):
    remove(path, "*.json")
    shutil.copy(foreign := shelves(made / "twin")[0], path)
    assert f"{foreign.name} was written under another plan" in cli("repair", path).out
    assert list(generate(path)) == read(made / "raw")


def test_a_foreign_shelf_is_set_aside(made, path, cli):
    foreign = shelves(SAMPLE / "sorted")[0]
    shutil.copy(foreign, path)
    shutil.copy(shelves(path)[0], beyond := path / f"{job_of(made / 'raw')}-00007.sqlite")
    with pytest.raises(ts.CorruptDatasetError, match=f"{foreign.name} belongs to no job"):
        ts.OfflineDataset(path)
    done = cli("repair", path)
    assert done.status == 0 and f"--accept {foreign.name[:16]}" in done.out
    assert contents(path) == contents(made / "raw")
    assert contents(path / "set-aside").keys() == {foreign.name, beyond.name}


def test_shelves_whose_records_are_lost_are_adopted_on_request(path, cli):
    first = job_of(path)
    expected = list(generate(path, seed=1))
    remove(path, "manifest.json", f"{first}.*.json")
    assert cli("repair", path, "--accept", first).status == 0
    assert read(path) == expected


def test_a_foreign_manifest_is_named_and_its_job_can_be_abandoned(made, path, cli):
    shutil.copy(made / "sorted" / "manifest.json", path)
    with pytest.raises(ts.CorruptDatasetError, match="only .*manifest.json knows"):
        ts.OfflineDataset(path)
    assert f"--abandon {job_of(made / 'sorted')}" in cli("repair", path).out
    assert cli("repair", path, "--abandon", job_of(made / "sorted")).status == 0
    assert contents(path) == contents(made / "raw")


def interrupted_append(path):
    before = set(shelves(path))
    generate(path, seed=1)
    *_, last = sorted(set(shelves(path)) - before)
    remove(path, last.name, f"{last.name[:16]}.done.json", "manifest.json")
    return last.name[:16]


def test_abandoning_an_unfinished_job(made, path, cli):
    job = interrupted_append(path)
    (path / f".{job}-00002.sqlite.0123456789ab.tmp").write_bytes(b"half a shelf")
    done = cli("repair", path)
    assert done.status == 1 and "run the same command (seed 1) again" in done.out
    assert cli("repair", path, "--abandon", job).status == 0
    assert contents(path) == contents(made / "raw")
    assert len(shelves(path / "set-aside")) == 2


def test_abandoning_an_overwrite_brings_the_old_dataset_back(made, path, cli):
    old = job_of(path)
    ts.sort_dataset(made / "twin", path, num_files=3, end_file_index=1, overwrite=True)
    [job] = {shelf.name[:16] for shelf in shelves(path)} - {old}
    assert cli("repair", path).status == 1
    assert cli("repair", path, "--abandon", job).status == 0
    assert contents(path) == contents(made / "raw")


def test_abandoning_one_job_forgets_no_loss_of_another(path, cli):
    first, lost = job_of(path), shelves(path)[2]
    job = interrupted_append(path)
    cli("repair", path)
    remove(path, f"{first}*")
    assert cli("repair", path, "--abandon", job).status == 1
    with pytest.raises(ts.IncompleteDatasetError, match=lost.name[:16]):
        ts.OfflineDataset(path)


def test_accepting_a_loss(made, path, cli):
    flip_record(shelves(path)[1])
    assert cli("repair", path, "--accept", job_of(path)).status == 0
    whole = read(made / "raw")
    assert read(path) == whole[:10] + whole[20:] and cli("verify", path).status == 0
    [note] = json.loads(cli("info", path, "--json").out)["missing"]
    assert "taken without 1 of 3 shelves" in note
    assert list(generate(path)) == whole


def test_a_loss_stays_in_view_after_sorting(path, tmp_path, cli):
    shelves(path)[1].unlink()
    ts.sort_dataset(path, tmp_path / "early", allow_incomplete=True)
    cli("repair", path, "--accept", job_of(path))
    ts.sort_dataset(path, tmp_path / "once")
    ts.sort_dataset(tmp_path / "once", tmp_path / "twice")
    for name in ("early", "twice"):
        assert "without 1 of 3 shelves" in cli("info", tmp_path / name).out


@pytest.mark.parametrize("name", ["raw", "sorted"])
def test_a_shelf_that_turns_up_after_its_loss_was_accepted_is_taken_in(name, made, tmp_path, cli):
    path = copy(made / name, tmp_path)
    (lost := shelves(path)[1]).unlink()
    cli("repair", path, "--accept", job_of(path))
    shutil.copy(made / name / lost.name, path)
    assert f"{lost.name} is left out" in cli("verify", path).out
    assert f"took {lost.name} back in" in cli("repair", path).out
    assert contents(path) == contents(made / name)


def test_an_accepted_job_does_not_hold_up_an_append_without_a_seed(path, cli):
    shelves(path)[1].unlink()
    cli("repair", path, "--accept", job_of(path))
    assert len(ts.save_dataset(branching, path, 5)) == 25


def test_accepting_an_overwrite_deletes_nothing(made, path, cli):
    old = {name: data for name, data in contents(path).items() if name != "manifest.json"}
    ts.sort_dataset(made / "twin", path, num_files=3, end_file_index=1, overwrite=True)
    [shelf] = [shelf for shelf in shelves(path) if shelf.name not in old]
    job, hidden = shelf.name[:16], shelf.rename(path / "hidden")
    done = cli("repair", path, "--accept", job)
    assert done.status == 1 and "--abandon it instead" in done.out
    hidden.rename(shelf)
    assert cli("repair", path, "--accept", job).status == 0
    assert contents(path / "set-aside") == old


def test_a_job_that_a_sort_overwrote_is_refused_before_it_runs(made, path):
    ts.sort_dataset(made / "twin", path, overwrite=True)
    before = shelves(path)
    with pytest.raises(ts.JobConflictError, match="a sort overwrote this .* new seed"):
        generate(path)
    assert shelves(path) == before


def test_tasks_restore_shelves_one_by_one_after_the_model_has_changed(tmp_path, cli):
    def write(shift, **task):
        def model():
            ts.tag("shift", shift)

        simulator = ModelRunner(model, (), {})
        sizes = {"num_traces": 30, "num_traces_per_file": 10}
        return run_generate(simulator, tmp_path, engine=Engine(), seed=0, **sizes, **task)

    write("old")
    remove(tmp_path, "*1.sqlite", "*2.sqlite")
    assert [write("new", task=task, num_tasks=3) for task in (1, 2)] == [False, True]
    assert [trace["shift"] for trace in ts.OfflineDataset(tmp_path)] == ["old"] * 10 + ["new"] * 20
    assert cli("verify", tmp_path).status == 0


def test_a_sort_knows_every_job_that_went_into_it(path, tmp_path, cli):
    first = job_of(path)
    generate(path, seed=1)
    ts.sort_dataset(ts.sort_dataset(path, tmp_path / "once"), tmp_path / "twice")
    with pytest.raises(ts.JobConflictError, match="a sort already holds"):
        generate(tmp_path / "twice", seed=1)
    shutil.copytree(tmp_path / "twice", path, dirs_exist_ok=True)
    done = cli("repair", path, "--abandon", first)
    assert done.status == 1 and "was sorted into" in done.out
    assert len(generate(tmp_path / "twice", seed=1, noise=0.2)) == 90


def another_sort(made, path):
    ts.sort_dataset(made / "raw", path, num_files=2)


def an_overlapping_extension(made, path):
    for count in (20, 30):
        ts.save_dataset(branching, path, count, 10, seed=0, args=(0.1,))
    remove(path, f"{job_of(made / 'raw')}*", "manifest.json")


@pytest.mark.parametrize(
    ("name", "other"),
    [("sorted", another_sort), ("raw", another_sort), ("raw", an_overlapping_extension)],
)
def test_one_dataset_copied_over_another_does_not_double_it(name, other, made, tmp_path, cli):
    path = copy(made / name, tmp_path)
    other(made, tmp_path / "other")
    shutil.copytree(tmp_path / "other", path, dirs_exist_ok=True)
    job = job_of(tmp_path / "other")
    for use in (ts.OfflineDataset, ts.TraceWriter):
        with pytest.raises(ts.CorruptDatasetError, match=f"{job}.*--abandon"):
            use(path)
    for command in ("verify", "repair"):
        done = cli(command, path)
        assert done.status == 1 and done.out.count("copied over another") == 1
    assert cli("repair", path, "--abandon", job).status == 0
    assert contents(path) == contents(made / name)


def test_only_the_user_can_say_that_a_writer_had_finished(tmp_path, cli):
    path = copy(SAMPLE / "unsorted", tmp_path)
    remove(path, "*.json")
    done = cli("repair", path)
    job = done.out.split("--accept ")[1][:16]
    assert done.status == 1 and cli("repair", path, "--accept", job).status == 0
    assert read(path) == read(SAMPLE / "unsorted")
    assert f"{job} was taken as it stood" in cli("info", path).out


def test_a_broken_sort_order_is_set_aside_and_sorted_again(made, tmp_path, cli):
    path = copy(made / "sorted", tmp_path)
    first, second, _ = shelves(path)
    data = first.read_bytes()
    first.write_bytes(second.read_bytes())
    second.write_bytes(data)
    for part, file in enumerate((first, second)):
        with forge.editing(file) as shelf:
            shelf.header["part"] = part
    assert cli("repair", path).out.count("breaks the sort order") == 2
    assert list(ts.sort_dataset(made / "raw", path, num_files=3)) == read(made / "sorted")
    assert cli("verify", path).status == 0


def test_nothing_readable_is_not_a_success(path, cli):
    remove(path, "*.json")
    for shelf in shelves(path):
        shelf.write_bytes(b"")
    done = cli("repair", path)
    assert done.status == 1 and "could be read" in done.out


def test_wrong_choices_change_nothing(made, path, cli):
    job = job_of(path)
    for options, message in (
        (["--abandon", job], "is finished"),
        (["--accept", "nothing"], f"there are {job}"),
        (["--accept", job, "--abandon", job], "both"),
    ):
        done = cli("repair", path, *options)
        assert done.status == 1 and message in done.err
    assert contents(path) == contents(made / "raw")
