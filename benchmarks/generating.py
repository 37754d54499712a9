"""Generating a dataset, against the bare model and pyprob.

The differences are smaller than a shared machine's drift. So turns are short and many, and each
is compared with the bare model's turn just before it.

The bare model records nothing. tracestore draws from the commonest families more quickly than torch
does, which pays for a part of the recording. The contender "bare model, our draws" shows how much.
"""

import shutil
from functools import partial
from operator import methodcaller, truediv

import torch

import tracestore as ts
from benchmarks import harness, with_pyprob, workloads
from tracestore.simulate.values import drawing

#: About a second's worth.
TRACES = {"gauss": 2500, "decay": 500, "grammar": 300}


def bare(name, count, draw):
    """The model with nothing recorded. As under tracestore, a given observation isn't drawn."""

    def sample(name, distribution):
        return draw(distribution)

    def observe(name, distribution, value=None):
        return draw(distribution) if value is None else value

    for _ in range(count):
        getattr(workloads, name)(sample, observe, torch.distributions)
    return count


def measure(name, scratch, rounds):
    count, model = TRACES[name], harness.model(name)
    seeds = iter(range(rounds + 1))
    runners = {
        "bare model": partial(bare, name, count, methodcaller("sample")),
        "tracestore": lambda: len(ts.save_dataset(model, scratch, count, count, seed=next(seeds))),
        "bare model, our draws": partial(bare, name, count, drawing.draw),
        "pyprob": partial(with_pyprob.generate, name, scratch, count // 10),
    }

    def clear(label):
        shutil.rmtree(scratch, ignore_errors=True)

    harness.turns(runners, 1, clear)
    rates = harness.turns(runners, rounds, clear)
    base = rates.pop("bare model")
    ratios = {label: harness.spread(list(map(truediv, own, base))) for label, own in rates.items()}
    return {"bare traces a second": harness.spread(base), **ratios}


def main():
    options = harness.arguments(__doc__, rounds=21)
    results = {}
    for name in options.workloads:
        results[name] = measure(name, options.data / "scratch", options.rounds)
        print(name)
        for label, figure in results[name].items():
            print("  {:<24}{median:>10,.2f}   ({min:,.2f} to {max:,.2f})".format(label, **figure))
    with_pyprob.close_files()
    harness.save(options, "generating", results, ["pyprob"])


if __name__ == "__main__":
    main()
