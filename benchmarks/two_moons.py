"""sbi in memory, sbi from the store and tracestore's own network, on sbibm's two moons task.

The score is sbibm's C2ST: how well a classifier tells 10,000 draws from the reference posterior's,
where 0.5 is the best. Both sbi contenders train a neural spline flow with the same settings, for
the same number of epochs, and tracestore's network has its defaults. A score depends on the seed
about as much as on the contender, so the contenders take turns with several seeds.

A second part trains sbi on wide data of two sizes, for the peak memory.

Every run has a fresh process with one thread. Its time is CPU time from opening the data to the end
of training, and its memory is the peak of the whole process by then.
"""

import multiprocessing
import os
import re
import statistics
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from itertools import product
from pathlib import Path

import numpy as np
import torch
from torch.distributions import Independent, Uniform

import tracestore as ts
from benchmarks import harness

PRIOR = Independent(Uniform(-torch.ones(2), torch.ones(2)), 1)
DRAWS = 10_000
#: sbi's defaults, 0.0005 and batches of 200 until the loss settles, take too long for a benchmark.
LEARNING_RATE = 1e-3
PIECE = 10_000


def write(folder, simulator, count):
    """The same simulations as two .npy files and as a dataset, without holding them all."""
    folder.mkdir()
    torch.manual_seed(0)
    width = simulator(PRIOR.sample((1,))).shape[1]
    files = [
        np.lib.format.open_memmap(folder / f"{name}.npy", "w+", np.float32, (count, columns))
        for name, columns in (("theta", 2), ("x", width))
    ]
    with ts.TraceWriter(folder / "store") as writer:
        for start in range(0, count, PIECE):
            theta = PRIOR.sample((min(PIECE, count - start),))
            x = simulator(theta)
            writer.add_arrays({"theta": theta}, {"x": x}, distributions={"theta": PRIOR})
            for file, values in zip(files, (theta, x)):
                file[start : start + PIECE] = values.numpy()


@contextmanager
def measured(figures):
    start = time.process_time()
    yield
    figures["cpu_seconds"] = time.process_time() - start
    # Not ru_maxrss, which starts at the parent's.
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    figures["peak_megabytes"] = int(peak) * 1024 / 1e6


def with_sbi(folder, observations, from_store, wide, batch_size, epochs):
    from sbi.inference import NPE
    from sbi.neural_nets import MDNConfig, NSFConfig

    from tracestore.interop.sbi import train

    warnings.simplefilter("ignore")  # Of reaching the cap, which the results record.
    options = {
        "training_batch_size": batch_size,
        "max_num_epochs": epochs,
        "learning_rate": LEARNING_RATE,
        "stop_after_epochs": epochs + 1,
    }
    figures = {}
    os.chdir(folder)  # sbi writes its logs where it runs.
    trainer = NPE(PRIOR, MDNConfig() if wide else NSFConfig(), show_progress_bars=False)
    with measured(figures):
        if from_store:
            train(trainer, ts.OfflineDataset("store"), **options)
        else:
            arrays = (torch.from_numpy(np.load(f"{name}.npy")) for name in ("theta", "x"))
            trainer.append_simulations(*arrays).train(**options)
    figures["epochs"] = trainer.summary["epochs_trained"][-1]
    posterior = trainer.build_posterior()
    return figures, [posterior.sample((DRAWS,), x, show_progress_bars=False) for x in observations]


def with_our_network(folder, observations):
    from tracestore.inference import InferenceNetwork, posterior, train

    figures = {}
    with measured(figures):
        network = InferenceNetwork(dataset := ts.OfflineDataset(folder / "store"))
        train(network, dataset, seed=torch.initial_seed())

    import sbibm

    simulator = sbibm.get_task("two_moons").get_simulator()

    def model(n):
        ts.observe("x", None, simulator(ts.sample("theta", PRIOR.expand([n]))))

    results = (
        posterior(model, network, {"x": x[0]}, DRAWS, seed=0, vectorize=DRAWS) for x in observations
    )
    return figures, [each.resample(DRAWS)["theta"] for each in results]


def _seeded(seed, contender, *arguments):
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    figures, draws = contender(*arguments)
    return figures, [each.numpy() for each in draws]


def in_fresh_process(contender, *arguments, seed=0):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_seeded, seed, contender, *arguments).result()


def show(name, figures):
    shown = (f"{key} {value:.4g}" for key, value in figures.items())
    print(f"  {name:<24}{', '.join(shown)}", flush=True)


def c2st_scores(task, draws):
    """The C2ST of the draws for observations 1, 2 and so on, against as many reference draws."""
    from sbibm.metrics import c2st

    return [
        float(c2st(task.get_reference_posterior_samples(number)[: len(own)], torch.as_tensor(own)))
        for number, own in enumerate(draws, 1)
    ]


def two_moons(folder, options):
    import sbibm

    task, numbers = sbibm.get_task("two_moons"), range(1, options.observations + 1)
    write(folder, task.get_simulator(), options.simulations)
    observations = [task.get_observation(number) for number in numbers]
    settings = False, options.batch_size, options.epochs
    contenders = {
        "sbi in memory": (with_sbi, False, *settings),
        "sbi from the store": (with_sbi, True, *settings),
        "our network": (with_our_network,),
    }
    results = {name: [] for name in contenders}
    print(f"two moons, {options.simulations:,} simulations")
    for seed, (name, (contender, *arguments)) in product(
        range(options.repeats), contenders.items()
    ):
        figures, draws = in_fresh_process(contender, folder, observations, *arguments, seed=seed)
        results[name].append({"c2st": statistics.mean(c2st_scores(task, draws)), **figures})
        show(name, results[name][-1])
    return {name: harness.spreads(runs) for name, runs in results.items()}


def memory(folder, count, options):
    mixing = torch.randn(2, options.width, generator=torch.Generator().manual_seed(0))
    write(folder, lambda theta: theta @ mixing + torch.randn(len(theta), options.width), count)
    results = {}
    print(f"{count:,} simulations of {options.width:,} floats")
    for name, from_store in (("sbi in memory", False), ("sbi from the store", True)):
        figures, _ = in_fresh_process(with_sbi, folder, [], from_store, True, options.batch_size, 1)
        results[name] = {key: figures[key] for key in ("cpu_seconds", "peak_megabytes", "epochs")}
        show(name, results[name])
    return results


def main():
    options = harness.arguments(
        __doc__,
        repeats=3,
        simulations=100_000,
        observations=2,
        batch_size=1000,
        epochs=24,
        wide_simulations=10_000,
        width=1000,
    )
    del options.workloads
    options.learning_rate = LEARNING_RATE
    options.data.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.data) as temporary:
        folder = Path(temporary).resolve()
        results = {"two_moons": two_moons(folder / "moons", options), "memory": {}}
        for count in (options.wide_simulations, 10 * options.wide_simulations):
            results["memory"][count] = memory(folder / f"wide-{count}", count, options)
    harness.save(options, "two_moons", results, ["sbi", "sbibm"])


if __name__ == "__main__":
    main()
