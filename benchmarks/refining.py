"""The default call of `posterior` on models that its network proposes badly, and against NUTS.

    python -m benchmarks.refining --workloads Radon nuts --repeats 1

Each model's network is trained as in `large_models`. `posterior` is then called for 2,000 runs on
several observations, and timed in CPU-seconds on one core. For the change point, a mode is the
stretch between two minima of the exact posterior, if it holds 5% of it. It is found if it gets half
of its exact mass.

`nuts` compares effective draws a CPU-second for a new observation. For NumPyro, those are of its
worst latent, from 1,000 steps of warm-up and 2,000 draws, without the time to compile. Clinics is
run both centred and not, and the better one counts.
"""

import os
import statistics
import tempfile
from pathlib import Path
from time import process_time

import torch

import tracestore as ts
from benchmarks import exact_models, hard_models, harness
from benchmarks.large_models import FRESH, medians
from benchmarks.two_moons import show
from tracestore.inference import InferenceNetwork, posterior, train

MODELS = "Regression", "Radon", "VagueBinomial", "Batting", "ChangePoint"


def prepared(model, count, options):
    """Returns a trained network, the CPU time of simulating and training, and some observations."""
    vectorize, start = _vectorize(model, 2000), process_time()
    with tempfile.TemporaryDirectory(dir=options.data) as folder:
        path = Path(folder, "training")
        dataset = ts.save_dataset(model, path, options.simulations, seed=0, vectorize=vectorize)
        train(network := InferenceNetwork(dataset), dataset, num_traces=options.traces)
    if hasattr(model, "data"):
        return network, process_time() - start, [model.data(seed) for seed in range(count)]
    fresh = ts.OnlineDataset(model, count, seed=FRESH, vectorize=vectorize)
    return (
        network,
        process_time() - start,
        [exact_models.observed_in(fresh[n]) for n in range(count)],
    )


def call(model, network, observed, seed, runs):
    start, vectorize = process_time(), _vectorize(model, runs)
    result = posterior(model, network, observed, runs, seed=seed, vectorize=vectorize, check=False)
    seconds, (log_evidence, moments) = process_time() - start, model.exact(observed)
    errors = [((result.mean(key) - mean) / std).abs().max() for key, (mean, std) in moments.items()]
    figures = {
        "ess": result.ess,
        "seconds": seconds,
        "refused": float(not result.reliable),
        "worst_mean_error_in_std": float(max(errors)),
        "evidence_error": abs(result.log_evidence - float(log_evidence)),
    }
    if isinstance(model, hard_models.ChangePoint):
        figures["modes_missed"] = modes_missed(model, observed, result)
    return figures


def modes_missed(model, observed, result):
    exact = model.by_change(observed)[0].softmax(0)
    found = result.expectation(lambda trace: trace["change"] == torch.arange(model.steps)).double()
    is_valley = (exact < exact.roll(1)) & (exact <= exact.roll(-1))
    exact, found = (is_valley.cumsum(0).bincount(each) for each in (exact, found))
    return int(((exact > 0.05) & (found < exact / 2)).sum())


def refining(name, options):
    model = getattr(hard_models, name)()
    count = options.change_points if name == "ChangePoint" else options.repeats
    network, _, observations = prepared(model, count, options)
    rows = [call(model, network, each, n, options.runs) for n, each in enumerate(observations)]
    show(f"{name}, median: ", medians(rows))
    show(f"{name}, most: ", {key: max(row[key] for row in rows) for key in rows[0]})
    return harness.spreads(rows)


def nuts_models(name, model):
    import jax.numpy as jnp
    import numpyro
    from numpyro.distributions import HalfNormal, ImproperUniform, Normal, constraints
    from numpyro.infer.reparam import LocScaleReparam

    def tracking(y):
        x = numpyro.sample("x", ImproperUniform(constraints.real_vector, (), y.shape))
        before = jnp.concatenate([jnp.zeros(1), x[:-1]])
        numpyro.factor("prior", Normal(model.memory * before, 1.0).log_prob(x).sum())
        numpyro.sample("y", Normal(x, model.noise), obs=y)

    def clinics(y):
        mean = numpyro.sample("mean", Normal(0.0, model.mean_scale))
        spread = numpyro.sample("spread", HalfNormal(model.spread_scale))
        effect = numpyro.sample("effect", Normal(mean, spread).expand([len(y)]).to_event(1))
        numpyro.sample("y", Normal(effect[:, None], model.noise), obs=y)

    if name == "Tracking":
        return [tracking]
    return [clinics, numpyro.handlers.reparam(clinics, {"effect": LocScaleReparam(0)})]


def nuts_rates(nuts_model, observations, runs):
    import jax
    import numpy as np
    from numpyro.diagnostics import effective_sample_size
    from numpyro.infer import MCMC, NUTS

    @jax.jit
    def draw(key, y):
        sampler = MCMC(NUTS(nuts_model), num_warmup=1000, num_samples=runs, progress_bar=False)
        sampler.run(key, y)
        return sampler.get_samples()

    rates = []
    for seed, observed in enumerate([observations[0], *observations]):
        y, start = torch.stack(list(observed.values())).squeeze(0).numpy(), process_time()
        draws = jax.block_until_ready(draw(jax.random.key(seed), y))
        seconds = process_time() - start
        sizes = (effective_sample_size(np.asarray(each)[None]).min() for each in draws.values())
        rates.append(float(min(sizes)) / seconds)
    return rates[1:]  # The first call compiles.


def against_nuts(name, options):
    model = getattr(exact_models, name)(100)
    network, training, observations = prepared(model, options.nuts_observations, options)
    rows = [call(model, network, each, n, options.runs) for n, each in enumerate(observations)]
    rates = [nuts_rates(each, observations, options.runs) for each in nuts_models(name, model)]
    ours = statistics.median(row["ess"] / row["seconds"] for row in rows)
    theirs = statistics.median(map(max, zip(*rates)))
    figures = {"ours": ours, "nuts": theirs, "ratio": ours / theirs, "training_seconds": training}
    show(f"{name}, draws a second: ", figures := figures | medians(rows))
    return figures


def _vectorize(model, rows):
    return rows if getattr(model, "vectorized", True) else None


def main():
    options = harness.arguments(
        __doc__,
        (*MODELS, "nuts"),
        repeats=3,
        change_points=20,
        nuts_observations=9,
        simulations=20_000,
        traces=100_000,
        runs=2000,
    )
    os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1"
    options.data.mkdir(parents=True, exist_ok=True)
    results = {}
    for name in options.workloads:
        if name == "nuts":
            results[name] = {each: against_nuts(each, options) for each in ("Tracking", "Clinics")}
        else:
            results[name] = refining(name, options)
        harness.save(options, "refining", results, ["numpyro", "jax"])


if __name__ == "__main__":
    main()
