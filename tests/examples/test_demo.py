import re

import numpy as np

from examples import demo


def test_the_printed_posteriors_agree(capsys):
    demo.show(result := demo.infer())
    lines = capsys.readouterr().out.split("exact\n")[-1].splitlines()
    inferred, exact = np.array([re.findall(r"-?\d+\.\d+", line) for line in lines], float).T
    assert len(exact) == 5
    np.testing.assert_allclose(inferred, exact, atol=0.05)
    assert result.ess > 1000  # Of 2,000 runs. The prior gives 200.


def test_the_exact_posterior_is_the_one_that_rejection_finds():
    random = np.random.default_rng(0)
    branch = random.integers(3, size=1_000_000)
    bursts = random.normal(demo.MEAN, demo.SPREAD, (len(branch), 4))
    total = (bursts * (np.arange(4) < demo.BURSTS.numpy()[branch, None])).sum(axis=1)
    kept = abs(random.normal(total, demo.NOISE) - 2.5) < 0.05

    exact, found = demo.exact(2.5), bursts[kept, 0]
    shares = np.bincount(branch[kept]) / kept.sum()
    np.testing.assert_allclose(exact.mixture_distribution.probs, shares, atol=0.015)
    np.testing.assert_allclose([exact.mean, exact.stddev], [found.mean(), found.std()], atol=0.015)
