"""Training and posteriors against pyprob's, in CPU time on one core.

    python -m benchmarks.inference

pyprob's LSTM trains on its own files for two minutes. Our network, of the same width, then trains
on an import of those files with a budget that doubles until it reaches pyprob's validation loss.
"""

import math
import tempfile
import warnings
from pathlib import Path
from time import process_time

import torch

import tracestore as ts
from benchmarks import harness, with_pyprob
from benchmarks.harness import AS_IT_IS
from benchmarks.training import WIDTH, race
from tracestore.inference import InferenceNetwork, posterior, train

#: The traces in pyprob's files for training and for validation, and the runs in a turn.
SIZES = {"gauss": (10_000, 1000, 200), "grammar": (2000, 200, 20)}
FAR = {"obs0": 8.0, "obs1": 9.0}


def pyprob_files(data, name):
    """Sorted for gauss. Sorting can't help on grammar, where traces seldom share a structure."""
    folders = [data / f"pyprob-{name}-{part}" for part in ("training", "validation")]
    for folder, count in zip(folders, SIZES[name]):
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=data) as scratch:
                made = Path(scratch, "raw")
                with_pyprob.generate(name, made, count)
                if name == "gauss" and folder == folders[0]:
                    with_pyprob.sort(made, made := Path(scratch, "sorted"))
                made.rename(folder)
    return folders


def time_to(loss, training, validation):
    """The seconds, with making the network, of the first budget that is enough."""
    for budget in (500 * 2**n for n in range(12)):
        start = process_time()
        network = InferenceNetwork(training, width=WIDTH)
        train(network, training, num_traces=budget, batch_size=harness.BATCH_SIZE)
        seconds = process_time() - start
        with torch.no_grad():
            reached = float(network(next(iter(ts.make_loader(validation, len(validation))))))
        if reached <= loss:
            break
    return network, {"loss": reached, "traces": budget, "seconds": seconds}


def against_pyprob(name, options):
    folders, model = pyprob_files(options.data, name), with_pyprob.Workload(name)
    keys, runs = harness.OBSERVATIONS[name], SIZES[name][2]
    training, validation = (ts.import_dataset(each, f"{each}-imported") for each in folders)
    seen = with_pyprob.train(model, folders[0], keys, WIDTH, options.seconds)
    theirs = {"loss": with_pyprob.validation_loss(model, folders[1]), "traces": seen}
    train(InferenceNetwork(training), training, num_traces=1)  # torch imports parts on first use.
    network, ours = time_to(theirs["loss"], training, validation)
    print(f"{name}: pyprob {theirs} in {options.seconds} s; tracestore {ours}")

    dataset = ts.OfflineDataset(harness.sorted_copy(options.data, name, 8000))
    native = InferenceNetwork(dataset, width=WIDTH)
    train(native, dataset, num_traces=20_000)
    observed = {key: validation[0][key] for key in keys}
    plain = with_pyprob.Workload(name)  # Without pyprob's network, which we have no use for.
    turns = {
        "tracestore": lambda: len(
            posterior(harness.model(name), native, observed, runs, **AS_IT_IS)
        ),
        "tracestore, pyprob's model": lambda: len(
            posterior(plain, network, observed, runs, **AS_IT_IS)
        ),
        "pyprob": lambda: with_pyprob.posterior(model, observed, runs).length,
    }
    rates = race(turns, options.repeats)
    harness.show(f"{name}: runs of a posterior a second", rates)
    result = {"pyprob": theirs | {"seconds": options.seconds}, "tracestore": ours, "runs": rates}
    if name == "gauss":
        far = with_pyprob.posterior(model, FAR, 2000)
        result["pyprob"]["far_ess_share"] = float(far.effective_sample_size) / 2000
    return result


def gauss_mean(trace):
    x, y = (variable.value for variable in trace.variables_controlled[-2:])
    s = x * x + y * y
    return 1 + math.sqrt(5) * x * torch.sqrt(-2 * torch.log(s) / s)


def far_observation(options):
    """Half of pyprob's time for training, at the default settings. The exact answer is 7.25."""
    dataset = ts.OfflineDataset(harness.sorted_copy(options.data, "gauss", 100_000))
    start = process_time()
    train(InferenceNetwork(dataset), dataset, num_traces=50_000)
    budget = int(50_000 * options.seconds / 2 / (process_time() - start))
    start, network = process_time(), InferenceNetwork(dataset)
    train(network, dataset, num_traces=budget)
    seconds = process_time() - start
    result = posterior(harness.model("gauss"), network, FAR, 2000, seed=0)
    mean = float(result.expectation(gauss_mean))
    std = float(result.expectation(lambda trace: (gauss_mean(trace) - mean) ** 2).sqrt())
    found = {"seconds": seconds, "ess_share": result.ess / 2000, "mean": mean, "std": std}
    print("gauss at 8 and 9:", found)
    return found


def main():
    options = harness.arguments(__doc__, seconds=120)
    options.data.mkdir(parents=True, exist_ok=True)
    warnings.filterwarnings("ignore", "Converting a tensor")
    results = {name: against_pyprob(name, options) for name in SIZES if name in options.workloads}
    results["far"] = far_observation(options)
    harness.save(options, "inference", results, ["pyprob", "zuko"])


if __name__ == "__main__":
    main()
