"""Vectorized simulators against their one-at-a-time twins and h5py, in CPU time on one core.

    python -m benchmarks.vectorized

It also measures the peak memory of a job at two sizes, and the whole way from an empty folder to a
posterior, against pyprob.
"""

import math
import multiprocessing
import shutil
import tempfile
import warnings
from functools import partial
from pathlib import Path
from time import process_time

import h5py
import torch
from torch.distributions import Categorical, Normal, Uniform

import tracestore as ts
from benchmarks import harness
from benchmarks.harness import AS_IT_IS
from benchmarks.training import race
from tracestore.inference import InferenceNetwork, posterior, train

ROWS = 16_384
OBSERVED, WANTED_ESS = {"obs0": 8.0, "obs1": 9.0}, 1000
STEPS = 20

#: Folders to remove, outside the time that is measured.
used = []


def gauss(n):
    """The workload of that name: the rows that were rejected draw again."""
    prior = Uniform(-1.0, 1.0).expand([n])
    x, y, going = torch.zeros(n), torch.zeros(n), torch.ones(n, dtype=torch.bool)
    while going.any():
        x = torch.where(going, ts.sample("x", prior, where=going), x)
        y = torch.where(going, ts.sample("y", prior, where=going), y)
        s = x * x + y * y
        going = s >= 1
    likelihood = Normal(1 + math.sqrt(5) * x * torch.sqrt(-2 * torch.log(s) / s), math.sqrt(2))
    ts.observe("obs0", likelihood)
    ts.observe("obs1", likelihood)


def jumps(*n):
    """Each step may jump, so nearly every trace has a structure of its own. It is its own twin."""
    coin, level = Categorical(torch.ones(*n, 2)), torch.zeros(n)
    for step in range(STEPS):
        jumping = ts.sample(f"jumps_{step}", coin) == 1
        if n or jumping:
            level = level + jumping * ts.sample(
                f"size_{step}", Normal(-level / 2, 1.0), where=jumping
            )
    ts.observe("level", Normal(level, 0.1))


def table(n, sample=ts.sample, observe=ts.observe):
    theta = sample("theta", Normal(torch.zeros(10), 1.0).expand([n, 10]))
    return theta, observe("x", None, theta + 0.1 * torch.randn(n, 10))


def with_h5py(folder, count):
    """Contiguous datasets without compression, which is h5py at its quickest."""
    with h5py.File(folder / "table.h5", "w") as file:
        sets = [file.create_dataset(name, (count, 10), "f4") for name in ("theta", "x")]
        for start in range(0, count, ROWS):
            arrays = table(ROWS, lambda name, prior: prior.sample(), lambda name, _, value: value)
            for own, array in zip(sets, arrays):
                own[start : start + ROWS] = array.numpy()


def job(model, **options):
    return lambda folder, count: ts.save_dataset(model, folder, count, seed=0, **options)


def turn(data, write, count):
    def run():
        folder = Path(tempfile.mkdtemp(dir=data))
        write(folder, count)
        used.append(folder)
        return count

    return run


def peak_megabytes(data, count):
    turn(data, job(gauss, vectorize=ROWS), count)()
    shutil.rmtree(used.pop())
    status = Path("/proc/self/status").read_text()  # getrusage would include the parent's peak.
    return int(status.split("VmHWM:")[1].split()[0]) / 1024


def ours_to_posterior(folder, seed):
    """The README's calls. Runs are added until the effective sample size is enough."""
    start, log_weights = process_time(), []
    dataset = ts.save_dataset(gauss, folder, 100_000, vectorize=ROWS, seed=seed)
    network = InferenceNetwork(dataset)
    train(network, dataset, seed=seed)
    while ess(log_weights) < WANTED_ESS:
        result = posterior(gauss, network, OBSERVED, ROWS, vectorize=ROWS, seed=len(log_weights))
        log_weights.append(result.log_weights)
    return {"seconds": process_time() - start, "runs": ROWS * len(log_weights)}


def pyprob_to_posterior(folder, seconds):
    """Its files and its LSTM, and also plain importance sampling, which needs no training. Both
    would take many minutes, so the time for the runs is extrapolated from a sample of them."""
    from benchmarks import with_pyprob

    start, model = process_time(), with_pyprob.Workload("gauss")
    with_pyprob.generate("gauss", folder, 5000)
    with_pyprob.train(model, folder, list(OBSERVED), 32, seconds)
    preparing, found = process_time() - start, {}
    for name, run, count, before in (
        ("with its network", partial(with_pyprob.posterior, model, OBSERVED), 4000, preparing),
        (
            "from the prior",
            partial(with_pyprob.posterior, model, OBSERVED, network=False),
            20_000,
            0,
        ),
    ):
        start = process_time()
        reached = float(run(count).effective_sample_size)
        sampling = (process_time() - start) * WANTED_ESS / reached
        found[name] = {"seconds": before + sampling, "ess_share": reached / count}
    return found


def ess(log_weights):
    return float(1 / torch.cat(log_weights).softmax(0).square().sum()) if log_weights else 0


def main():
    options = harness.arguments(__doc__, calls=64, pyprob_seconds=45)
    data, many, results = options.data, options.calls * ROWS, {}
    data.mkdir(parents=True, exist_ok=True)
    warnings.filterwarnings("ignore", "Converting a tensor")
    dataset = ts.save_dataset(gauss, data / "gauss-vectorized", 100_000, vectorize=ROWS, seed=0)
    network, twin = InferenceNetwork(dataset), harness.model("gauss")
    train(network, dataset, num_traces=30_000)
    contests = {
        "gauss": (turn(data, job(gauss, vectorize=ROWS), many), turn(data, job(twin), 3000)),
        "jumps": (turn(data, job(jumps, vectorize=ROWS), many // 32), turn(data, job(jumps), 300)),
        "table": (
            turn(data, job(table, vectorize=ROWS), 2 * many),
            turn(data, with_h5py, 2 * many),
        ),
        "posterior": (
            lambda: len(posterior(gauss, network, OBSERVED, 2 * ROWS, vectorize=ROWS, **AS_IT_IS)),
            lambda: len(posterior(twin, network, OBSERVED, 200, **AS_IT_IS)),
        ),
    }
    for name, turns in contests.items():
        labels = "vectorized", "h5py" if name == "table" else "one at a time"
        results[name] = race(dict(zip(labels, turns)), options.repeats)
        harness.show(f"{name}: traces a second", results[name])
        while used:
            shutil.rmtree(used.pop())

    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        counts = many, 10 * many
        results["peak MB"] = {n: pool.apply(peak_megabytes, (data, n)) for n in counts}
    print("Peak MB:", results["peak MB"])

    if options.pyprob_seconds:
        with tempfile.TemporaryDirectory(dir=data) as folder:
            seeds = range(options.repeats)
            runs = [ours_to_posterior(Path(folder, str(seed)), seed) for seed in seeds]
            results["to a posterior"] = {
                "tracestore": harness.spreads(runs),
                "pyprob": pyprob_to_posterior(Path(folder, "theirs"), options.pyprob_seconds),
            }
        print("From an empty folder to a posterior:", results["to a posterior"])
    harness.save(options, "vectorized", results, ["h5py", "pyprob"])


if __name__ == "__main__":
    main()
