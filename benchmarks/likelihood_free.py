"""Posteriors of simulators without a likelihood, from few simulations and at the default settings.

    python -m benchmarks.likelihood_free --workloads slcp ar1 --repeats 1 --folds 1

sbibm's tasks are scored by its C2ST: how well a classifier tells our draws from the reference
posterior's, where 0.5 is the best. The standard score is the mean over five folds of 10,000 draws
of each, and costs more time than training. `--folds 1` estimates it within about 0.01.

`ar1` infers the coefficient of an autoregressive series, which is stored as one observation. Its
score is the root-mean-square error of the posterior mean, beside that of the exact posterior mean.

Each seed has its own simulations, which are stored with their prior. Training stops by itself,
unless `--traces` is given. Its time is CPU time on one core, and includes making the network.
"""

import statistics
import tempfile
from time import process_time

import torch
from torch.distributions import Independent, MultivariateNormal, Normal, Uniform

import tracestore as ts
from benchmarks import harness
from benchmarks.two_moons import DRAWS, show
from tracestore.inference import InferenceNetwork, posterior, train

TASKS = "gaussian_linear", "gaussian_mixture", "bernoulli_glm_raw", "slcp"
BOUND = 0.9


def trained(folder, prior, simulator, count, seed, options):
    torch.manual_seed(seed)
    theta = prior.sample((count,))
    with ts.TraceWriter(folder) as writer:
        writer.add_arrays({"theta": theta}, {"x": simulator(theta)}, distributions={"theta": prior})
    start = process_time()
    dataset = ts.OfflineDataset(folder)
    network = InferenceNetwork(dataset)
    train(network, dataset, seed=seed, **({"num_traces": options.traces} if options.traces else {}))
    return network, process_time() - start


def draws(network, prior, x, count, seed):
    def model(n):
        ts.sample("theta", prior.expand([n]))
        ts.observe("x", None, x.expand(n, *x.shape))

    result = posterior(model, network, {"x": x}, count, seed=seed, vectorize=count, check=False)
    return result.resample(count)["theta"], result.reliable


def torch_prior(task):
    """A task's prior as torch's own distribution. sbibm has it as Pyro's."""
    parameters = task.get_prior_params()
    if "low" in parameters:
        return Independent(Uniform(**parameters), 1)
    return MultivariateNormal(**parameters)


def c2st(reference, own, folds):
    """sbibm's C2ST, which is the mean over five folds. Fewer `folds` estimate the same score."""
    from sklearn.model_selection import KFold, cross_val_score
    from sklearn.neural_network import MLPClassifier

    data = ((torch.cat([reference, own]) - reference.mean(0)) / reference.std(0)).numpy()
    labels = [0] * len(reference) + [1] * len(own)
    classifier = MLPClassifier([10 * own.shape[1]] * 2, max_iter=10_000, random_state=1)
    splits = list(KFold(5, shuffle=True, random_state=1).split(data))[:folds]
    return float(cross_val_score(classifier, data, labels, cv=splits).mean())


def sbibm_task(name, folder, seed, options):
    import sbibm

    task = sbibm.get_task(name)
    prior, simulator = torch_prior(task), task.get_simulator()
    network, seconds = trained(folder, prior, simulator, options.simulations, seed, options)
    print(f"  {name}, seed {seed}: trained in {seconds:.0f} s", flush=True)
    observations = [task.get_observation(k + 1)[0] for k in range(options.observations)]
    own, passed = zip(*(draws(network, prior, x, DRAWS, seed) for x in observations))
    start = process_time()
    references = map(task.get_reference_posterior_samples, range(1, len(own) + 1))
    scores = [c2st(reference, each, options.folds) for reference, each in zip(references, own)]
    return {
        "c2st": statistics.mean(scores),
        **{f"c2st_{number}": score for number, score in enumerate(scores, 1)},
        "refused": passed.count(False),
        "training_seconds": seconds,
        "c2st_seconds": process_time() - start,
    }


def ar1_series(coefficients, length):
    """x[t] = coefficient * x[t - 1] + standard normal noise, where x[0] is noise alone."""
    x = torch.randn(length, len(coefficients))
    for step in range(1, length):
        x[step] += coefficients * x[step - 1]
    return x.T.contiguous()


def ar1_exact_means(x):
    """The likelihood is Gaussian in the coefficient, and the uniform prior cuts off its tails."""
    before, after = x[:, :-1].double(), x[:, 1:].double()
    precision = before.square().sum(1)
    likelihood = Normal((before * after).sum(1) / precision, precision.rsqrt())
    grid = torch.linspace(-BOUND, BOUND, 3601, dtype=torch.float64)
    return grid @ likelihood.log_prob(grid[:, None]).softmax(0)


def ar1(folder, seed, options):
    def simulator(coefficients):
        return ar1_series(coefficients, options.length)

    prior = Uniform(-BOUND, BOUND)
    network, seconds = trained(folder, prior, simulator, options.ar1_simulations, seed, options)
    torch.manual_seed(1_000_000 + seed)
    truth = prior.sample((options.series,))
    series = simulator(truth)
    own, passed = zip(*(draws(network, prior, x, 1000, seed) for x in series))
    means = torch.stack(own).mean(1)
    return {
        "error": float((means - truth).square().mean().sqrt()),
        "exact_error": float((ar1_exact_means(series) - truth).square().mean().sqrt()),
        "refused": passed.count(False),
        "training_seconds": seconds,
    }


def main():
    options = harness.arguments(
        __doc__,
        (*TASKS, "ar1"),
        repeats=3,
        first_seed=0,
        traces=0,
        simulations=10_000,
        observations=3,
        folds=5,
        ar1_simulations=5000,
        length=1000,
        series=100,
    )
    options.data.mkdir(parents=True, exist_ok=True)
    results, packages = {}, [] if options.workloads == ["ar1"] else ["sbibm", "scikit-learn"]
    for name in options.workloads:
        runs = []
        for seed in range(options.first_seed, options.first_seed + options.repeats):
            with tempfile.TemporaryDirectory(dir=options.data) as folder:
                if name == "ar1":
                    runs.append(ar1(folder, seed, options))
                else:
                    runs.append(sbibm_task(name, folder, seed, options))
            show(f"{name}, seed {seed}: ", runs[-1])
        results[name] = harness.spreads(runs)
        show(f"{name}, all seeds: ", {key: each["median"] for key, each in results[name].items()})
        harness.save(options, "likelihood_free", results, packages)


if __name__ == "__main__":
    main()
