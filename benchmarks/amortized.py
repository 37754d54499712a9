"""Many draws, many observations and calibration, from a network that is trained once.

    python -m benchmarks.amortized --workloads slcp scalar --repeats 1

For a task of sbibm, our network and each of sbi's density estimators train on the same simulations
until they stop by themselves. Their accuracy is the mean log density of fresh true parameters,
where higher is better. They then take turns at 1,000 draws for each of 1,000 observations, with
`network.sample` and sbi's `sample_batched`. Ours includes its checks. sbi is at its quickest: it
gets the observations in pieces of the best of a few sizes, and `reject_outside_prior=False`, so
some of its draws lie outside the prior. Its default call rejects those, and is timed once, for at
most `--patience` seconds.

`scalar` times a million draws of one number. `calibration` times 1,000 traces of a model of two
numbers, and of one whose runs differ in structure, so that the model has to run. All times are
CPU-seconds on one core.
"""

import statistics
import tempfile
import warnings
from functools import partial
from pathlib import Path
from time import process_time

import torch

import tracestore as ts
from benchmarks import harness, suite_models
from benchmarks.likelihood_free import torch_prior
from benchmarks.two_moons import show
from tracestore.inference import InferenceNetwork, calibration, train

ESTIMATORS = "mdn", "maf", "nsf"
COUNT, PIECES = 1000, (2, 5, 20, 100)


def timed(calls, repeats):
    """Returns the median seconds of each call, in turns."""
    seconds = {name: [] for name in calls}
    for _ in range(repeats):
        for name, call in calls.items():
            start = process_time()
            call()
            seconds[name].append(process_time() - start)
    return {name: statistics.median(each) for name, each in seconds.items()}


def trained(dataset):
    train(network := InferenceNetwork(dataset), dataset)
    return network


def against_sbi(name, folder, options):
    import sbibm
    from sbi.inference import NPE
    from sbi.neural_nets import posterior_nn

    task = sbibm.get_task(name)
    prior = torch_prior(task)
    theta, true = prior.sample((options.simulations,)), prior.sample((COUNT,))
    x, observed = map(task.get_simulator(), (theta, true))
    with ts.TraceWriter(folder) as writer:
        writer.add_arrays({"theta": theta}, {"x": x}, distributions={"theta": prior})
    network = trained(ts.OfflineDataset(folder))
    calls = {"tracestore": partial(network.sample, {"x": observed}, COUNT, batched=True)}
    scores = {"tracestore": network.log_prob({"theta": true, "x": observed})}
    defaults = {}
    for kind in ESTIMATORS:
        trainer = NPE(prior, posterior_nn(kind), show_progress_bars=False, tracker=_Silent())
        estimator = trainer.append_simulations(theta, x).train()
        sample = trainer.build_posterior().sample_batched
        sample = partial(sample, (COUNT,), show_progress_bars=False)
        calls[label := f"sbi {kind}"] = at_its_quickest(sample, observed)
        scores[label] = estimator.log_prob(true[None], observed)
        limited = partial(sample, observed, max_sampling_time=options.patience)
        defaults[label] = {"seconds_by_default": seconds_unless_stopped(limited)}
    seconds = timed(calls, options.repeats)
    return {
        k: {"seconds": seconds[k], "log_density": scores[k].mean().item(), **defaults.get(k, {})}
        for k in calls
    }


def at_its_quickest(sample, observed):
    """Returns a call that draws for all observations, in pieces of the size that suits sbi best."""

    def in_pieces(rows, size):
        return [sample(piece, reject_outside_prior=False) for piece in rows.split(size)]

    seconds = timed({size: partial(in_pieces, observed[:100], size) for size in PIECES}, 1)
    return partial(in_pieces, observed, min(seconds, key=seconds.get))


def seconds_unless_stopped(call):
    """Returns the seconds of a call, or -1 if sbi gives up."""
    try:
        return timed({"": call}, 1)[""]
    except RuntimeError:
        return -1


class _Silent:
    """sbi's tracker would write logs into the working directory."""

    log_dir = None

    def __getattr__(self, name):
        return lambda *args, **kwargs: None


def of_suite(name, folder, options):
    model = suite_models.FIRST[name]
    dataset = ts.save_dataset(model, folder / name, options.simulations, seed=0, vectorize=2000)
    fresh = ts.save_dataset(model, folder / f"{name} fresh", COUNT, seed=1, vectorize=COUNT)
    return model, trained(dataset), fresh


def scalar(folder, options):
    _, network, _ = of_suite("gaussian", folder, options)
    call = partial(network.sample, {"y": [1.0]}, 1_000_000)
    return {"a million draws": {"seconds": timed({"": call}, options.repeats)[""]}}


def calibrating(folder, options):
    calls = {}
    for name in "banana", "bursts":
        model, network, fresh = of_suite(name, folder, options)
        calls[name] = partial(calibration, network, fresh, model=model, vectorize=100)
    return {name: {"seconds": each} for name, each in timed(calls, options.repeats).items()}


def main():
    own = {"scalar": scalar, "calibration": calibrating}
    options = harness.arguments(
        __doc__, ("two_moons", *own), repeats=3, simulations=10_000, patience=30
    )
    options.data.mkdir(parents=True, exist_ok=True)
    warnings.filterwarnings("ignore", module="sbi|nflows|__main__")
    results = {}
    for name in options.workloads:
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory(dir=options.data) as folder:
            results[name] = own.get(name, partial(against_sbi, name))(Path(folder), options)
        for contender, figures in results[name].items():
            show(f"{name}, {contender}: ", figures)
        harness.save(options, "amortized", results, ["sbi"])


if __name__ == "__main__":
    main()
