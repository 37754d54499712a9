"""How often `posterior` returns a wrong result, and how often it refuses a right one.

    python -m benchmarks.reliability --workloads first --repeats 4

Each model of the suite gets a well-trained network, and one bad proposal, which takes turns among a
network trained for a few steps, one trained on a cut of the data, one trained on 300 simulations,
one on 1,500, and an untrained one. Both are called at the default settings on fresh observations,
with the model's likelihood and, where it can be hidden, without. With a likelihood, None is tried
too.

A result is wrong if a mean is off by more than a third of the exact standard deviation, or a
standard deviation by more than 30%. Discrete choices that are nearly certain, with an exact
standard deviation below 0.05, are left out.
"""

import tempfile
from collections import Counter
from pathlib import Path

import torch

import tracestore as ts
from benchmarks import harness, suite_models
from benchmarks.exact_models import observed_in
from benchmarks.two_moons import show
from tracestore.inference import InferenceNetwork, UnreliableError, posterior, train

HALVES = {"first": suite_models.FIRST, "second": suite_models.SECOND}
FAULTS = "few steps", "cut", "300 simulations", "1,500 simulations", "untrained"
SIZES = {"300 simulations": 300, "1,500 simulations": 1500}


def network_for(dataset, fault=None):
    if fault in SIZES:
        dataset = dataset[: SIZES[fault]]
    elif fault == "cut":
        key = dataset[0].variables_controlled[0].address
        middle = dataset.stack(key)[key].reshape(len(dataset), -1)[:, 0].double().median()
        test = {key: lambda values: values.reshape(len(values), -1)[:, 0] >= middle}
        dataset = dataset.filter(where=test, batched=True)
    network = InferenceNetwork(dataset)
    if fault != "untrained":
        train(network, dataset, num_traces=2000 if fault == "few steps" else None)
    return network


def error_of(result, exact):
    """Returns the worst error, as a multiple of what is tolerated."""
    errors = []
    for key, (mean, std) in exact.items():
        shift, widening = 3 * (result.mean(key) - mean) / std, (result.std(key) / std - 1) / 0.3
        is_discrete = not result.resample(20)[key].double().frac().any()
        errors.append(shift.abs().maximum(widening.abs()).where(std > 0.05 * is_discrete, 0).max())
    return float(max(errors))


def call(model, network, observed, exact, likelihood, seed, runs):
    """Returns the error of one call, and the names of the checks that refused it."""
    options = {
        "seed": seed,
        "vectorize": runs,
        "kwargs": {} if likelihood else {"likelihood": False},
    }
    try:
        return error_of(posterior(model, network, observed, runs, **options), exact), []
    except UnreliableError as error:
        failed = [check.name for check in error.result.checks if not check.passed]
        return error_of(error.result, exact), failed or ["a single choice"]


def calls_of(name, model, fault, folder, options):
    dataset = ts.save_dataset(model, folder / "a", options.simulations, seed=0, vectorize=2000)
    fresh = ts.save_dataset(model, folder / "b", options.repeats, seed=1, vectorize=options.repeats)
    cases = [(observed := observed_in(trace), model.exact(observed)[1]) for trace in fresh]
    networks = {"well trained": network_for(dataset), fault: network_for(dataset, fault)}
    for likelihood in [True, False] if getattr(model, "can_hide", False) else [True]:
        for label, network in (networks | ({"prior": None} if likelihood else {})).items():
            for seed, (observed, exact) in enumerate(cases):
                error, failed = call(
                    model, network, observed, exact, likelihood, seed, options.runs
                )
                if (error > 1) != bool(failed) or (failed and likelihood):
                    print(f"    {name}, {label}, {likelihood=}: error {error:.2f}, {failed=}")
                yield likelihood, label, error > 1, bool(failed)


def rates(calls):
    counts = Counter((is_wrong, refused) for *_, is_wrong, refused in calls)
    returned, right = (
        counts[True, False] + counts[False, False],
        counts[False, True] + counts[False, False],
    )
    return {
        "calls": len(calls),
        "refused": (len(calls) - returned) / len(calls),
        "wrong_of_returned": counts[True, False] / max(returned, 1),
        "refused_of_right": counts[False, True] / max(right, 1),
    }


def main():
    options = harness.arguments(__doc__, HALVES, repeats=8, simulations=20_000, runs=2000)
    options.data.mkdir(parents=True, exist_ok=True)
    results = {}
    for half in options.workloads:
        calls = []
        for number, (name, model) in enumerate(HALVES[half].items()):
            torch.manual_seed(0)
            with tempfile.TemporaryDirectory(dir=options.data) as folder:
                calls += calls_of(name, model, FAULTS[number % len(FAULTS)], Path(folder), options)
        plain = [each for each in calls if not each[0]]
        results[half] = {
            "all": rates(calls),
            "with a likelihood": rates([each for each in calls if each[0]]),
            "without, well trained": rates([each for each in plain if each[1] not in FAULTS]),
        }
        for fault in FAULTS:
            results[half][f"without, {fault}"] = rates([each for each in plain if each[1] == fault])
        for label, figures in results[half].items():
            show(f"{half} half, {label}: ", figures)
        harness.save(options, "reliability", results)


if __name__ == "__main__":
    main()
