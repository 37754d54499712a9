"""Runs that repeat one another's draws are refused, and honest repeats are stored."""

import ctypes
import itertools
import json
import math
import random
import time

import numpy as np
import pytest
import torch
from torch.distributions import Bernoulli, Categorical, Normal, Poisson
from torch.utils.data import DataLoader

import tracestore as ts
from tests.format.make_sample import SAMPLE
from tests.jobs.rig import table, told
from tests.support import branching, imaging
from tracestore.inference import posterior
from tracestore.jobs import generate
from tracestore.jobs.draws import SamplePlan, draws_of
from tracestore.jobs.model_checks import hidden_state
from tracestore.jobs.shelf_rows import picked
from tracestore.storage.columnar.rows import Rows

#: A frozen scipy distribution, on two workers of a release that didn't seed it.
REPEATED = SAMPLE.with_name("repeated")
PRIOR = Normal(0.0, 1.0)


class Native:
    """State that no seeding reaches, which starts again in each copy."""

    def __init__(self):
        self.state = 1

    def draw(self):
        self.state = (self.state * 6364136223846793005 + 1442695040888963407) % 2**64
        return (self.state >> 11) / 2**53

    def __call__(self):
        for _ in range(1 + random.randrange(3)):
            ts.sample("fresh", PRIOR)
        ts.observe("x", None, torch.tensor([self.draw(), random.random()]))


class Sobol:
    def __init__(self):
        self.engine = torch.quasirandom.SobolEngine(3, scramble=True, seed=0)

    def __call__(self):
        ts.observe("x", None, self.engine.draw()[0])


class Noisy:
    """Added to fresh draws, repeated noise leaves no two stored values equal."""

    def __init__(self, noise):
        self.noise = noise

    def __call__(self):
        ts.observe("x", None, ts.sample("z", PRIOR) + self.noise())


def drand48():
    function = ctypes.CDLL(None).drand48
    function.restype = ctypes.c_double
    return function()


class Coins(Native):
    def __call__(self):
        ts.observe("x", None, torch.tensor([self.draw() < 0.5 for _ in range(40)]))


class DrawsItsDetector:
    """Each worker would have a detector of its own."""

    gain = None

    def __call__(self):
        z = ts.sample("z", PRIOR)
        self.gain = torch.randn(3) if self.gain is None else self.gain
        ts.observe("x", None, self.gain * z)


HIDDEN = [Native, Sobol, Coins, DrawsItsDetector, lambda: Noisy(drand48)]
HIDDEN += [lambda: Noisy(lambda: 1000 + drand48() / 10)]


@pytest.fixture
def quick_runs(monkeypatch):
    """Keeps a busy machine from making a quick model look too slow to probe."""
    monkeypatch.setattr(hidden_state, "_FIRST_RUN_SECONDS", 60)
    monkeypatch.setattr(hidden_state, "_SMALL_JOB_SECONDS", 60)


@pytest.fixture
def no_probe(monkeypatch):
    """As for a rare branch or a small job of slow runs, which only the job's results show."""
    monkeypatch.setattr(generate, "refuse_hidden_state", lambda *_: None)


@pytest.mark.usefixtures("quick_runs")
@pytest.mark.parametrize("options", [{"workers": 2}, {"task": 1, "num_tasks": 2}])
@pytest.mark.parametrize("model", HIDDEN)
def test_hidden_state_is_refused_before_processes_share_a_job(model, options, tmp_path):
    with pytest.raises(ts.SimulatorError, match="'x' of .* depends on state that no seed sets"):
        ts.save_dataset(model(), tmp_path, 20, 10, seed=0, **options)
    with pytest.raises(ts.DatasetNotFoundError):
        ts.OfflineDataset(tmp_path)


@pytest.mark.usefixtures("quick_runs")
def test_the_probe_makes_two_runs_on_a_busy_machine(tmp_path, monkeypatch):
    """The first two draws of drand48 are both close to zero, so a single run shows nothing."""
    monkeypatch.setattr(hidden_state, "_QUICK_SECONDS", 0)
    model = Noisy(lambda: 1000 + drand48() / 10)
    with pytest.raises(ts.SimulatorError, match="state that no seed sets"):
        ts.save_dataset(model, tmp_path, 80, 10, seed=0, workers=2)


def test_a_job_of_a_few_traces_is_probed_if_two_are_equal(tmp_path):
    def task(number):
        ts.save_dataset(Sobol(), tmp_path, 2, seed=0, task=number, num_tasks=2)

    task(0)
    with pytest.raises(ts.SimulatorError, match="state that no seed sets"):
        task(1)
    with pytest.raises(ts.IncompleteDatasetError):
        ts.OfflineDataset(tmp_path)


def test_hidden_state_is_refused_in_a_vectorized_model(tmp_path):
    def model(n):
        z = ts.sample("z", PRIOR.expand([n]))
        ts.observe("x", None, z + torch.tensor([native.draw() for _ in range(n)]))

    native = Native()
    with pytest.raises(ts.SimulatorError, match="state that no seed sets"):
        ts.save_dataset(model, tmp_path, 2000, vectorize=500, seed=0, workers=2)


@pytest.mark.parametrize("model", [Sobol, lambda: Noisy(drand48)])
def test_hidden_state_is_refused_in_the_workers_of_an_online_dataset(model):
    online = ts.OnlineDataset(model(), 40)
    assert len({x for trace in online for x in trace["x"].flatten().tolist()}) >= 40
    batches = iter(DataLoader(online, 8, num_workers=2, collate_fn=ts.collate))
    with pytest.raises(ts.SimulatorError, match="state that no seed sets"):
        next(batches)
    batches._shutdown_workers()  # The garbage collector would wait ten seconds for them.


def test_hidden_state_is_refused_in_the_workers_of_a_posterior():
    def model():
        ts.observe("y", Normal(ts.sample("z", PRIOR) + native.draw(), 1.0))

    native = Native()
    with pytest.raises(ts.SimulatorError, match="state that no seed sets"):
        posterior(model, None, {"y": 0.0}, 40, workers=2)


def test_hidden_state_is_refused_on_ranks():
    loader = ts.make_loader(ts.OnlineDataset(Sobol(), 40), 4, rank=1, world_size=2)
    with pytest.raises(ts.SimulatorError, match="state that no seed sets"):
        list(loader)


def test_one_process_may_go_on_with_hidden_state_and_loses_none_of_it_to_a_check(tmp_path):
    model = Sobol()
    for seed, count in (0, 30), (0, 60), (1, 30):
        dataset = ts.save_dataset(model, tmp_path, count, seed=seed)
    assert torch.equal(dataset.stack("x")["x"], Sobol().engine.draw(90))


@pytest.mark.parametrize(("where", "seed"), [("raw", 0), ("raw", 1), ("sorted", 1)])
def test_a_new_process_may_not_start_hidden_state_again(where, seed, tmp_path):
    ts.save_dataset(Noisy(Native().draw), tmp_path / "raw", 30, seed=0)
    ts.sort_dataset(tmp_path / "raw", tmp_path / "sorted")
    with pytest.raises(ts.SimulatorError, match="starts again in a new process"):
        ts.save_dataset(Noisy(Native().draw), tmp_path / where, 60, seed=seed)
    assert len(ts.OfflineDataset(tmp_path / where)) == 30


def test_a_job_with_repeats_stays_unfinished_until_it_is_accepted(tmp_path, cli, no_probe):
    raw = tmp_path / "raw"
    for _ in range(2):
        with pytest.raises(ts.SimulatorError, match="repeat one another's values at 'x', so"):
            ts.save_dataset(Native(), raw, 200, 50, seed=0, workers=2, allow_changed_model=True)
        assert cli("repair", raw).status == 1
        with pytest.raises(ts.IncompleteDatasetError, match="repeat one another's draws"):
            ts.OfflineDataset(raw)
    assert cli("repair", raw, "--accept", next(raw.glob("*.plan.json")).name[:16]).status == 0
    assert len(ts.sort_dataset(raw, tmp_path / "sorted", num_files=3)) == 200
    assert not list(raw.glob("*.refused"))
    for name in ("raw", "sorted"):
        done = cli("verify", tmp_path / name, "--json")
        assert done.status == 1 and list(json.loads(done.out)["repeated"]) == ["x"]


def test_two_copies_that_fall_out_of_step(tmp_path, no_probe):
    def model():
        for _ in range(1 + random.randrange(4)):
            ts.observe("x", None, native.draw())

    array, native = {"seed": 0, "num_tasks": 2, "allow_changed_model": True}, Native()
    ts.save_dataset(model, tmp_path, 1200, 300, task=0, **array)
    native = Native()
    with pytest.raises(ts.SimulatorError, match="repeat one another's values at 'x'"):
        ts.save_dataset(model, tmp_path, 1200, 300, task=1, **array)


def test_an_append_that_repeats_an_earlier_job_is_left_out(tmp_path):
    ts.save_dataset(Native(), tmp_path, 30, seed=0)
    with pytest.raises(ts.SimulatorError, match="of trace 0 of another seed"):
        ts.save_dataset(Native(), tmp_path, 30, seed=1, allow_changed_model=True)
    with pytest.warns(UserWarning, match="repeat one another's draws.*left out"):
        assert len(ts.OfflineDataset(tmp_path)) == 30


def test_a_sort_of_folders_that_repeat_one_another_stays_unfinished(tmp_path):
    sources = [ts.save_dataset(Native(), tmp_path / f"{n}", 40, seed=n) for n in range(2)]
    with pytest.raises(ts.SimulatorError, match="of another seed"):
        ts.sort_dataset(sources, tmp_path / "sorted")
    with pytest.raises(ts.IncompleteDatasetError):
        ts.OfflineDataset(tmp_path / "sorted")


def test_a_check_takes_no_line_from_a_file_that_the_model_reads(tmp_path):
    (tmp_path / "input").write_text("".join(f"{n}\n" for n in range(60)))
    with open(tmp_path / "input", "rb", buffering=0) as file:
        model = Noisy(lambda: 100 * int(file.readline()))
        for seed in range(2):
            dataset = ts.save_dataset(model, tmp_path / "runs", 30, seed=seed)
    assert (dataset.stack("x")["x"] / 100).round().tolist() == list(range(60))


def test_a_stored_dataset_with_repeats_opens_and_fails_verify(tmp_path, cli):
    ts.sort_dataset(REPEATED, tmp_path)
    for path in (REPEATED, tmp_path):
        done = cli("verify", path)
        assert done.status == 1 and "repeat one another's values at 'x'," in done.out


def seeds_torch():
    theta = ts.sample("theta", PRIOR)
    torch.manual_seed(3)
    ts.observe("y", Normal(theta, 1.0))


def seeds_numpy():
    np.random.seed(3)
    ts.observe("y", None, ts.sample("theta", PRIOR) + np.random.normal())


def seeds_python():
    random.seed(3)
    ts.observe("y", None, ts.sample("theta", PRIOR) + random.random())


def draws_a_choice_with_a_fixed_seed():
    theta = ts.sample("theta", None, value=np.random.default_rng(0).normal())
    ts.observe("y", Normal(theta, 1.0))


def makes_a_generator():
    ts.observe("x", None, np.random.default_rng(42).normal(size=600))
    ts.sample("theta", PRIOR)


def makes_one_trace():
    ts.observe("y", None, 2 * ts.sample("theta", PRIOR, value=Native().draw()))


def too_narrow_for_float32():
    ts.observe("y", Normal(ts.sample("time", Normal(1126259462.0, 1.0)), 1000.0))


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (seeds_torch, "calls torch.manual_seed with the same seed"),
        (seeds_numpy, "calls np.random.seed with the same seed"),
        (seeds_python, "calls random.seed with the same seed"),
        (draws_a_choice_with_a_fixed_seed, "the choices at 'theta' are continuous"),
        (makes_a_generator, "no observation ever varies"),
        (makes_one_trace, "the choices at 'theta' are continuous"),
        (too_narrow_for_float32, "float64"),
    ],
)
def test_a_model_that_draws_the_same_in_every_run_is_refused(model, cause, tmp_path):
    with pytest.raises(ts.SimulatorError, match=cause):
        ts.save_dataset(model, tmp_path, 50, seed=0, max_failures=100)
    with pytest.raises(ts.IncompleteDatasetError, match="repeat one another's draws"):
        ts.OfflineDataset(tmp_path)
    for read in (list, lambda online: list(ts.make_loader(online, 10))):
        with pytest.raises(ts.SimulatorError, match=cause):
            read(ts.OnlineDataset(model, 50))


def discrete():
    k = ts.sample("k", Categorical(torch.ones(40)))
    ts.sample("count", Poisson(3.0))
    ts.sample("off", Bernoulli(0.0))
    ts.observe("level", None, torch.tensor([0.1, 0.7, 1 / 3])[k % 3])
    ts.observe("catalogue", None, torch.sin(k.float()))
    ts.observe("axis", None, torch.linspace(0.1, 0.9, 700))
    ts.observe("clipped", None, torch.randn(()).clamp(-0.1, 0.1))
    image = torch.zeros(30, 30)
    image[3, k % 30] = 0.3 * (k < 4)
    ts.observe("image", None, image)
    ts.tag("setting", 0.25)


def rare():
    ts.observe("event", None, ts.sample("u", PRIOR) > 2.0)


def seeds_itself_at_random():
    torch.manual_seed(np.random.randint(2**31))
    branching()


def seeds_and_draws_nothing():
    branching()
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(42)


class LoadsEmulators:
    """It sets one up for each branch, which seeds torch and draws from it."""

    def __init__(self):
        self.emulators = {}

    def __call__(self):
        if (k := int(ts.sample("k", Categorical(torch.ones(4))))) not in self.emulators:
            torch.manual_seed(0)
            self.emulators[k] = torch.nn.Linear(1, 1).requires_grad_(False)
        ts.observe("y", Normal(self.emulators[k](torch.ones(1)), 1.0))


def has_a_fixed_design():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        design = torch.randn(3)
    ts.observe("y", Normal(design * ts.sample("z", PRIOR), 1.0))


class Bookkeeping:
    """It has a cache, a counter, a clock and a solver that starts from its last solution."""

    def __init__(self):
        self.calls, self.root, self.emulator = itertools.count(), 1.0, None

    def __call__(self):
        if self.emulator is None:
            torch.manual_seed(0)
            self.emulator = torch.nn.Linear(1, 1).requires_grad_(False)
        z = ts.sample("z", PRIOR)
        while abs(self.root**2 - math.exp(z)) > 1e-3 * math.exp(z):
            self.root = (self.root + math.exp(z) / self.root) / 2
        ts.observe("y", Normal(self.emulator(z[None]) + self.root, 1.0))
        ts.tag("progress", next(self.calls) / 7)
        ts.tag("clock", time.time())


CORRECT = [discrete, rare, branching, imaging, seeds_itself_at_random, has_a_fixed_design]
CORRECT += [seeds_and_draws_nothing, LoadsEmulators()]
CORRECT += [Bookkeeping(), Noisy(lambda: np.random.default_rng().normal())]


@pytest.mark.parametrize("model", CORRECT)
def test_a_correct_model_is_stored_without_a_word(model, tmp_path, cli):
    for seed, count, workers in (0, 300, 2), (0, 400, 1), (1, 200, 1):
        assert not told(ts.save_dataset, model, tmp_path, count, seed=seed, workers=workers)
    assert cli("verify", tmp_path).out.startswith("ok:")
    online = ts.OnlineDataset(model, 50, seed=0)
    assert len([*online, *online]) == 100


def test_a_choice_that_is_fixed_on_purpose_is_stored(tmp_path):
    def model():
        noise = np.random.default_rng(np.random.randint(2**31)).normal()
        ts.observe("y", None, ts.sample("z", PRIOR, value=truth) + noise)

    truth = torch.tensor(math.pi)
    with pytest.warns(UserWarning, match="have one value in all traces"):
        assert len(ts.save_dataset(model, tmp_path, 50, seed=0)) == 50


def test_a_design_that_a_writer_repeats_is_no_fault(tmp_path, cli):
    with ts.TraceWriter(tmp_path) as writer:
        writer.add_arrays({"theta": torch.rand(50).repeat(4)}, {"x": torch.rand(200)})
    assert cli("verify", tmp_path).out.startswith("ok:")


def repeats_in(rows, seeds=1):
    ruler = SamplePlan.across(rows.count, seeds)
    return draws_of([picked(rows, ruler.places(rows))]).repeats()


def test_chance_collisions_among_millions_of_float32():
    values = np.random.default_rng(0).random(2_000_000, np.float32)
    assert len(np.unique(values)) < len(values) - 100_000
    assert repeats_in(table(values)) == {}
    values[1_234_567:] = values[: len(values) - 1_234_567]
    [repeat] = repeats_in(table(values)).values()
    assert repeat.second - repeat.first == 1_234_567


@pytest.mark.parametrize("levels", [1, 2, 3, 30, 1000])
def test_seeds_with_discrete_values_of_their_own(levels):
    generator = np.random.default_rng(levels)
    tables = [table(generator.choice(generator.random(levels), 300), seed) for seed in range(20)]
    assert repeats_in(Rows.join(tables), 20) == {}


def test_a_generator_that_is_seeded_from_the_clock():
    assert list(repeats_in(table(np.repeat([0.1, 0.7, 0.4], 100)))) == ["x"]
