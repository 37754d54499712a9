import gc
import importlib
import os
import pickle
import shlex
import signal
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch
from torch.distributions import Normal

import tracestore as ts
from tests.interop.ppx_support import alive, command, simulator, started, wait_until
from tracestore.inference import InferenceNetwork, calibration, posterior, train
from tracestore.interop import ppx
from tracestore.interop.ppx import process
from tracestore.jobs import simulation
from tracestore.jobs.model_checks import hidden_state


@pytest.fixture
def pids(tmp_path, monkeypatch):
    """The file in which the simulators note their process ids."""
    monkeypatch.setenv("PIDS", str(tmp_path / "pids"))
    return tmp_path / "pids"


def variables(traces):
    return [trace.variables for trace in traces]


def test_every_way_of_running_gives_the_same_traces_and_leaves_no_process(tmp_path, pids, cli):
    model = simulator()
    alone = ts.save_dataset(model, tmp_path / "alone", 12, 6, seed=0)
    assert len(started(pids)) == 1 and not alive(pids)
    copy = pickle.loads(pickle.dumps(model))
    ts.save_dataset(copy, tmp_path / "workers", 12, 6, seed=0, workers=2)
    with ThreadPoolExecutor(1) as executor:
        ts.save_dataset(model, tmp_path / "executor", 12, 12, seed=0, executor=executor)
    options = ["--num-traces", 12, "--seed", 0]
    done = cli("generate", "--ppx", shlex.join(command()), tmp_path / "shell", *options)
    assert done.status == 0, done.err
    assert not alive(pids)
    for name in ("workers", "executor", "shell"):
        other = ts.OfflineDataset(tmp_path / name)
        assert variables(other) == variables(alone) and other[3].id == alone[3].id


def test_an_online_dataset_keeps_one_process_for_as_long_as_the_model_exists(pids):
    model = simulator()
    assert not started(pids)
    assert len(list(ts.OnlineDataset(model, 5))) == 5
    twice = ts.record(lambda own=model: ts.tag("sum", own() + own()))
    totals = [each.value for each in twice.variables if each.name == "total"]
    assert len(totals) == 2 and torch.allclose(twice["sum"], sum(totals))
    assert len(started(pids)) == len(alive(pids)) == 1
    del model
    gc.collect()
    assert not alive(pids)


def test_inflation_weighs_the_traces_and_a_run_that_is_too_long_is_drawn_again(tmp_path):
    trace = ts.record(simulator("gauss"), prior_inflation=True)
    squares = trace["mu"] ** 2 + trace["nuisance_a"] ** 2
    expected = 2 * torch.tensor(3.0).log() - squares * 4 / 9
    assert trace.log_importance_weight == pytest.approx(expected.item(), abs=1e-4)
    dataset = ts.save_dataset(simulator(), tmp_path, 3, seed=1, max_length=3, max_failures=20)
    assert {trace.length_controlled for trace in dataset} == {2}
    assert "more than max_length=3" in dataset.failures[0].error


@pytest.mark.parametrize(
    ("fault", "timeout", "how"),
    [
        ("crash", None, "was killed by SIGKILL"),
        ("quit", 60, "exited with status 3"),
        ("hang", 0.7, "ran past the timeout of 0.7 s"),
        ("reset", None, "broke the protocol with a RESET message"),
    ],
)
def test_a_fault_is_a_failed_run_with_the_end_of_the_output(tmp_path, pids, fault, timeout, how):
    model, options = simulator("faulty", fault), {"seed": 3, "timeout": timeout}
    dataset = ts.save_dataset(model, tmp_path / "a", 4, max_failures=9, **options)
    assert dataset.stack("x")["x"].max() <= 1
    assert dataset.failures[0].error.startswith(how)
    assert dataset.failures[0].error.endswith("(its output ends: ... | negative energy)")
    with pytest.raises(ts.SimulatorError, match=f"{how}.*negative energy.* to repeat that run"):
        ts.save_dataset(model, tmp_path / "b", 4, **options)
    wait_until(lambda: not alive(pids))


@pytest.mark.parametrize("padding", [0, 400])
def test_a_failure_stores_no_secret_even_where_the_output_is_cut(tmp_path, monkeypatch, padding):
    secret = "open-sesame-" * (padding + 2)
    monkeypatch.setenv("SAYS", f"key {secret} refused")
    dataset = ts.save_dataset(
        simulator("faulty", "quit", KEY=secret), tmp_path, 4, seed=3, max_failures=9
    )
    assert dataset.failures[0].error.endswith("refused | negative energy)")
    assert not any(b"sesame" in path.read_bytes() for path in tmp_path.rglob("*.*"))


@pytest.mark.parametrize(("own_noise", "probe_seconds"), [("", 0), ("yes", 0), ("yes", 1000)])
def test_a_leak_is_restarted_unless_that_would_repeat_draws(
    tmp_path, monkeypatch, own_noise, probe_seconds
):
    """With enough time, the probe for hidden state makes so many runs that it leaks too."""
    monkeypatch.setattr(hidden_state, "_QUICK_SECONDS", probe_seconds)
    monkeypatch.setattr(simulation, "_LEAK_BYTES", 30_000_000)
    monkeypatch.setattr(process, "_MEMORY_SECONDS", 0)
    starts, start = [], process.Process.__init__  # Those of the probe's children don't count.
    monkeypatch.setattr(process.Process, "__init__", lambda *a: starts.append(start(*a)))
    model = simulator("faulty", "leak", OWN_NOISE=own_noise)
    dataset = ts.save_dataset(model, tmp_path, 30, seed=0)
    assert len(dataset) == 30 and not dataset.failures
    assert len(list(ts.OnlineDataset(model, 30, seed=0))) == 30
    posterior(model, None, {"y": 0.0}, 40, seed=0, check=False)
    assert (len(starts) == 2) == bool(own_noise)  # The posterior takes over the running one.


def test_a_simulator_whose_own_noise_would_repeat_after_a_crash_is_refused(tmp_path):
    with pytest.raises(ts.SimulatorError, match="state that no seed sets"):
        ts.save_dataset(simulator("faulty", "none", OWN_NOISE="yes"), tmp_path, 100, max_failures=1)


@pytest.mark.parametrize("probe_seconds", [0, 1000])
def test_a_posterior_refuses_such_a_simulator_once_it_has_crashed(monkeypatch, probe_seconds):
    """With enough time, the probe for hidden state makes so many runs that it crashes too."""
    monkeypatch.setattr(hidden_state, "_QUICK_SECONDS", probe_seconds)
    model = simulator("faulty", "crash", OWN_NOISE="yes")
    with pytest.raises(ts.SimulatorError, match="state that no seed sets"):
        posterior(model, {"x": Normal(0.0, 0.5)}, {"y": 0.0}, 100, seed=0, max_failures=50)


def test_nothing_outlives_a_job_that_is_killed(tmp_path, pids):
    """Each simulator hangs, and has been started by a wrapper script."""
    words = ["sh", "-c", '"$@"; true', "sh", *command("chain", 0, 1000)]
    if not (job := os.fork()):
        try:
            ts.save_dataset(ppx.Simulator(words), tmp_path / "a", 2, 1, workers=2)
        finally:
            os._exit(1)
    try:
        wait_until(lambda: len(alive(pids)) == 2)
        addresses = [psutil.Process(pid).cmdline()[2] for pid in alive(pids)]
        folders = [Path(address.removeprefix("ipc://")).parent for address in addresses]
        assert [folder.stat().st_mode & 0o777 for folder in set(folders)] == [0o700] * 2
    finally:
        os.kill(job, signal.SIGKILL)
        os.waitpid(job, 0)
    wait_until(lambda: not alive(pids) and not any(folder.exists() for folder in folders))


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize(
    ("words", "why"),
    [
        (["./missing"], "No such file"),
        (["sh", "-c", "echo no licence; exit 2"], "exited with status 2.*no licence"),
        (["sh", "-c", "sleep 100"], "hasn't answered"),
    ],
)
def test_a_command_that_cannot_start_is_no_failed_run(tmp_path, monkeypatch, words, why, workers):
    monkeypatch.setattr(process, "_START_SECONDS", 0.2 if "answered" in why else 60)
    model = ppx.Simulator([*words, "{address}"])
    with pytest.raises(ts.SimulatorError, match=f"^can't start .*{why}"):
        ts.save_dataset(model, tmp_path, 500, workers=workers, max_failures=workers * 9 - 9)
    assert not list(tmp_path.glob("*.plan.json"))


def test_the_folder_and_environment_are_used_and_a_long_temporary_path_is_not(
    tmp_path, monkeypatch
):
    (long := tmp_path / ("x" * 120)).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(long))
    (tmp_path / "sim").write_text(f'#!/bin/sh\nexec {shlex.join(command()[:2])} "$AT" gauss')
    (tmp_path / "sim").chmod(0o700)
    assert ppx.Simulator(["./sim"], cwd=tmp_path, env={"AT": "{address}"})().shape == (1,)


def test_mistakes_are_refused(tmp_path, cli):
    importlib.import_module("pyro")  # It must not take the simulator for one of its models.
    with pytest.raises(TypeError, match="list of words"):
        ppx.Simulator("./sim {address}")
    with pytest.raises(ValueError, match="lacks {address}"):
        ppx.Simulator(["./sim"])
    with pytest.raises(TypeError, match="takes no args"):
        ts.save_dataset(simulator(), tmp_path, 1, args=(1,))
    with pytest.raises(ValueError, match="leave out vectorize"):
        ts.save_dataset(simulator(), tmp_path, 4, vectorize=2)
    with pytest.raises(ts.UnstorableError, match="place in memory.*-rdynamic"):
        ts.record(simulator(CALLER="(null)+0x55d0c81f32a4"))
    for models in ([], ["a.py:f", "--ppx", "./sim {address}"]):
        assert "give one model" in cli("generate", *models, tmp_path, "--num-traces", 1).err


def test_a_rebuilt_simulator_does_not_extend_a_dataset(tmp_path):
    ts.save_dataset(simulator(), tmp_path, 4, seed=0)
    with pytest.raises(ts.JobConflictError, match="gives other traces"):
        ts.save_dataset(simulator(BUILD="1"), tmp_path, 8, seed=0)
    assert len(ts.save_dataset(simulator(), tmp_path, 8, seed=0)) == 8


@pytest.fixture(scope="module")
def gauss(tmp_path_factory):
    dataset = ts.save_dataset(simulator("gauss"), tmp_path_factory.mktemp("gauss"), 600, seed=0)
    torch.manual_seed(0)
    train(network := InferenceNetwork(dataset), dataset, num_traces=1200)
    return dataset, network


def test_a_posterior_takes_plain_numbers_and_predicts(gauss, pids):
    model, network = simulator("gauss"), gauss[1]
    result = posterior(model, network, {"y": 2.0}, 200, seed=0, refine=0)
    assert len(started(pids)) == 1 and not alive(pids)
    assert result.mean("mu").item() == pytest.approx(1, abs=0.2)
    assert result.log_evidence == pytest.approx(-2.266, abs=0.2)
    assert result.predictive(100)["y"].mean().item() == pytest.approx(1, abs=0.5)
    assert not alive(pids)
    summary = result.summary()
    assert "[0]" not in str(summary) and summary["mu[0]"] == summary["mu"]
    assert result.summary("mu[0]")["mu[0]"] == pytest.approx(summary["mu"])
    draws = network.sample({"y": [2.0, -2.0]}, 200, batched=True, seed=0, check=False)["mu"]
    assert draws.mean(1).flatten().tolist() == pytest.approx([1, -1], abs=0.3)


def test_the_choices_of_a_loop_go_by_their_name():
    result = posterior(simulator("looping"), None, {"y": 1.5}, 200, seed=0)
    assert list(result.summary()) == list(result.summary("z")) == ["z[0]", "z#2[0]"]
    assert result.mean("z#2") == result.mean("[forward()+0x10]__Normal__2") != result.mean("z")
    assert result.mean("z#2").item() == pytest.approx(0.5, abs=0.25)


@pytest.mark.parametrize(
    ("arguments", "why"),
    [
        (["choice", 2_459_000], "the values of 'mu' lie so close to 2.* float32 can't tell"),
        (["observation"], "the values of 'y' lie so close"),
        (["observation", 1e45], "1e\\+45 doesn't fit float32"),
    ],
)
def test_values_that_float32_would_lose_are_refused(tmp_path, arguments, why):
    with pytest.raises(ts.UnstorableError, match=why):
        ts.save_dataset(simulator("offset", *arguments), tmp_path, 40, seed=0)


def test_a_tag_keeps_its_precision():
    trace = ts.record(simulator("offset", "tag"))
    assert trace["time"].item() == 1e9 + trace["mu"].item()


def test_noise_that_is_negligible_on_purpose_is_not_refused(tmp_path):
    dataset = ts.save_dataset(simulator("noiseless"), tmp_path, 40, seed=0)
    assert all(torch.allclose(trace["y"], trace["k"], atol=1e-7) for trace in dataset)


@pytest.mark.parametrize(("where", "observed"), [("observation", {"y": 1e9 + 2}), ("data", {})])
def test_data_far_from_zero_are_scored_exactly(where, observed):
    result = posterior(simulator("offset", where), {"mu": Normal(1.0, 0.5**0.5)}, observed, 40)
    assert result.log_evidence == pytest.approx(-2.2655, abs=0.001)


def test_an_observation_needs_no_distribution():
    [observation] = ts.record(simulator("without_likelihood")).variables[1:]
    assert (observation.address, observation.kind) == ("[forward()+0x30]__None__1", "observed")


def test_a_named_choice_can_be_observed():
    result = posterior(simulator("gauss"), None, {"mu": 0.5, "y": 0.5}, 40, seed=0)
    assert result.log_evidence == pytest.approx(-1.963, abs=0.001)


def test_one_value_is_not_taken_for_several_observations_of_one_name():
    with pytest.raises(ts.SimulatorError, match="several statements are named 'y'"):
        posterior(simulator("repeating"), None, {"y": 0.5}, 40)


def test_a_network_refuses_a_rebuilt_simulator(gauss):
    rebuilt, why = simulator("gauss", BUILD="4"), r"rebuilt: it has '\[forward\(\)\+0x14\]"
    with pytest.raises(ValueError, match=why):
        posterior(rebuilt, gauss[1], {"y": 2.0}, 40)
    with pytest.raises(ValueError, match=why):
        calibration(gauss[1], ts.OnlineDataset(rebuilt, 20, seed=1))
    with pytest.raises(ValueError, match="may have been rebuilt"):  # It has other functions too.
        posterior(simulator("gauss", CALLER="inlined"), gauss[1], {"y": 2.0}, 40)


def test_without_a_likelihood_a_moved_observation_is_refused_too(tmp_path):
    dataset = ts.save_dataset(simulator("without_likelihood"), tmp_path, 100, seed=0)
    rebuilt = simulator("without_likelihood", LAST_OFFSET="64")
    with pytest.raises(ValueError, match=r"rebuilt: it has '\[forward\(\)\+0x40\]"):
        posterior(rebuilt, InferenceNetwork(dataset), {"y": 2.0}, 40)


def test_infer_takes_names_and_patterns(gauss):
    def proposed(infer):
        addresses = InferenceNetwork(gauss[0], infer=infer).core.known_addresses()
        return [address[11:15] for address in addresses]

    assert proposed("mu") == proposed("[forward()+0x1?]*") == ["0x10"]
    assert proposed("nuisance_*") == ["0x20"]
    with pytest.raises(ValueError, match="'sigma\\*', which isn't among the choices 'mu'"):
        proposed(["mu", "sigma*"])
