"""What the inference network costs at its default settings. Times are CPU time on one core.

    git worktree add --detach build/older COMMIT
    python -m benchmarks.network_costs --baseline build/older

`--workloads` picks among these parts:

- `memory`: the peak of a fresh process that makes and trains a network on long traces. Their
  choices are written as a loop (Tracking), or as one wide value (Clinics).
- `decay` and `grammar`: traces a second in whole calls of `train`. With `--baseline`, this checkout
  and the other each keep a process, and take short turns. The ratio is that of neighbouring turns,
  so that the machine's changing load cancels.
- `vector`: the time of a run of a model that isn't vectorized and has one vector choice, in
  `posterior` with a trained network and with none. These take turns too.
"""

import subprocess
import sys
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from time import process_time

import torch
from torch.distributions import Normal

import tracestore as ts
from benchmarks import harness
from benchmarks.exact_models import Clinics, Tracking
from benchmarks.two_moons import in_fresh_process, measured, show
from tracestore.inference import InferenceNetwork, posterior, train

HERE = Path(__file__).resolve().parent
ELEMENTS = 3, 10, 100


def make_and_train(path, num_traces):
    figures = {}
    with measured(figures):
        dataset = ts.OfflineDataset(path)
        train(
            InferenceNetwork(dataset), dataset, **({"num_traces": num_traces} if num_traces else {})
        )
    return figures, []


def memory(options):
    results = {}
    for kind in (Tracking, Clinics):
        name, count = f"{kind.__name__}({options.choices})", options.memory_simulations
        with tempfile.TemporaryDirectory(dir=options.data) as path:
            ts.save_dataset(kind(options.choices), path, count, seed=0, vectorize=500)
            results[name], _ = in_fresh_process(make_and_train, path, options.memory_traces)
        show(name, results[name])
    return results


def answer(process):
    line = process.stdout.readline()
    if not line:
        raise RuntimeError(f"the process for {process.args[2]} ended; its error is printed above")
    return float(line)


def turn(process):
    print(file=process.stdin, flush=True)
    return answer(process)


def training_speed(name, options):
    path = harness.sorted_copy(options.data, name, options.simulations)
    checkouts = {"ours": HERE.parent} | ({"baseline": options.baseline} if options.baseline else {})
    processes, making, rounds = {}, {}, []
    with ExitStack() as stack:
        for label, checkout in checkouts.items():
            script = HERE / "training_turns.py"
            command = [sys.executable, script, checkout.resolve(), path, str(options.turn_traces)]
            process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
            )
            processes[label] = stack.enter_context(process)
            making[label] = answer(process)
            turn(process)  # The first turn pays for imports and for filling caches.
        show(f"{name}, seconds to make: ", making)
        for _ in range(options.repeats):
            rates = {label: turn(process) for label, process in processes.items()}
            if options.baseline:
                rates["ratio"] = rates["ours"] / rates["baseline"]
            rounds.append(rates)
    return {**summary(f"{name}, traces a second: ", rounds), "seconds_to_make": making}


def vector_model(elements):
    z = ts.sample("z", Normal(torch.zeros(elements), 1.0))
    ts.observe("y", Normal(z, 1.0))


def vector_runs(elements, options):
    model = partial(vector_model, elements)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory(dir=options.data) as path:
        dataset = ts.save_dataset(model, path, options.simulations, seed=0)
        network = InferenceNetwork(dataset)
        train(network, dataset, num_traces=options.turn_traces)
    observed = {"y": 2**0.5 * torch.randn(elements)}

    def milliseconds(proposer):
        start = process_time()
        result = posterior(model, proposer, observed, options.runs, seed=0, **harness.AS_IT_IS)
        if proposer is not None and result.fallback_rate:
            raise RuntimeError("the network left choices to the prior, so its time means nothing")
        return 1000 * (process_time() - start) / options.runs

    rounds = []
    for _ in range(1 + options.repeats):
        ours, prior = milliseconds(network), milliseconds(None)
        rounds.append({"network": ours, "prior": prior, "ratio": ours / prior})
    return summary(f"{elements} elements, ms a run: ", rounds[1:])


def summary(title, rounds):
    spreads = harness.spreads(rounds)
    show(title, {key: each["median"] for key, each in spreads.items()})
    return spreads


def main():
    options = harness.arguments(
        __doc__,
        ("memory", "decay", "grammar", "vector"),
        repeats=7,
        paths=["baseline"],
        choices=10_000,
        memory_simulations=1000,
        memory_traces=1024,
        simulations=8000,
        turn_traces=10_240,
        runs=1000,
    )
    options.data.mkdir(parents=True, exist_ok=True)
    results = {}
    for name in options.workloads:
        if name == "memory":
            results[name] = memory(options)
        elif name == "vector":
            results[name] = {elements: vector_runs(elements, options) for elements in ELEMENTS}
        else:
            results[name] = training_speed(name, options)
        harness.save(options, "network_costs", results)


if __name__ == "__main__":
    main()
