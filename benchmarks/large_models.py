"""Importance sampling on models with a hundred steps or groups, against their exact posteriors.

    python -m benchmarks.large_models --workloads Tracking Clinics --repeats 1

For each model and seed, it simulates a dataset, trains a network at the default settings, and calls
`posterior`, without refining, on fresh observations. Tracking's network is also used on a longer
series than it was trained on. Training time is CPU time on one core, and includes making the
network.

The errors of the means are root mean squares over all the choices. Each error is also given in
Monte Carlo standard errors, which are estimated from the effective size. Values of about 1 or less
are then what chance explains, unless the effective size is too small to be trusted itself.
"""

import math
import statistics
import tempfile
from pathlib import Path
from time import process_time

import torch

import tracestore as ts
from benchmarks import exact_models, harness
from benchmarks.two_moons import show
from tracestore.inference import InferenceNetwork, posterior, train

MODELS = "Tracking", "Regimes", "Clinics", "UnknownDynamics", "PositionAndVelocity"
#: Added to a seed for the observations, so that they aren't among the training traces.
FRESH = 1_000_000


def trained(model, folder, seed, options):
    count = options.simulations
    dataset = ts.save_dataset(model, folder / "training", count, seed=seed, vectorize=2000)
    torch.manual_seed(seed)
    start = process_time()
    network = InferenceNetwork(dataset)
    train(network, dataset, num_traces=options.traces, seed=seed)
    return network, process_time() - start


def compare(model, network, observed, seed, runs):
    start = process_time()
    result = posterior(
        model, network, observed, runs, seed=seed, vectorize=runs, **harness.AS_IT_IS
    )
    seconds = process_time() - start
    log_evidence, moments = model.exact(observed)
    errors = [((result.mean(key) - mean) / std).flatten() for key, (mean, std) in moments.items()]
    mean_error = float(torch.cat(errors).square().mean().sqrt())
    evidence_error = abs(result.log_evidence - float(log_evidence))
    # The floor is for equal weights, whose estimate would otherwise have no error at all.
    evidence_variance = max(1 / result.ess - 1 / runs, 1 / runs**2)
    return {
        "ess": result.ess,
        "mean_error_in_std": mean_error,
        "mean_error_in_se": mean_error * math.sqrt(result.ess),
        "evidence_error": evidence_error,
        "evidence_error_in_se": evidence_error / math.sqrt(evidence_variance),
        "posterior_seconds": seconds,
    }


def on_fresh_observations(model, network, path, seed, options):
    count = options.observations
    fresh = ts.save_dataset(model, path, count, seed=FRESH + seed, vectorize=count)
    observations = (exact_models.observed_in(fresh[row]) for row in range(count))
    return [
        compare(model, network, observed, 2 * FRESH + seed * count + row, options.runs)
        for row, observed in enumerate(observations)
    ]


def medians(rows):
    return {key: statistics.median(row[key] for row in rows) for key in rows[0]}


def measure(name, options):
    """The figures of one kind of model by length, over all the seeds and observations."""
    kind, rows = getattr(exact_models, name), {}
    lengths = [options.length]
    if name == "Tracking" and options.longer not in (0, options.length):
        lengths.append(options.longer)
    for seed in range(options.first_seed, options.first_seed + options.repeats):
        with tempfile.TemporaryDirectory(dir=options.data) as temporary:
            folder = Path(temporary)
            network, seconds = trained(kind(options.length), folder, seed, options)
            for length in lengths:
                label, path = f"{name}({length})", folder / f"fresh-{length}"
                found = on_fresh_observations(kind(length), network, path, seed, options)
                found = [{**each, "training_seconds": seconds} for each in found]
                rows.setdefault(label, []).extend(found)
                show(f"{label}, seed {seed}: ", medians(found))
    for label, found in rows.items():
        show(f"{label}, all seeds: ", medians(found))
    return {label: harness.spreads(found) for label, found in rows.items()}


def main():
    options = harness.arguments(
        __doc__,
        MODELS,
        repeats=3,
        first_seed=0,
        length=100,
        longer=1000,
        simulations=20_000,
        traces=100_000,
        runs=2000,
        observations=5,
    )
    options.data.mkdir(parents=True, exist_ok=True)
    results = {}
    for name in options.workloads:
        results |= measure(name, options)
        harness.save(options, "large_models", results)


if __name__ == "__main__":
    main()
