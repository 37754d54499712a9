import re

import numpy as np
import torch

from examples import demo


def test_the_printed_posteriors_agree(capsys):
    with torch.random.fork_rng():
        demo.main()
    lines = capsys.readouterr().out.split("exact\n")[-1].splitlines()
    table = np.array([re.findall(r"-?\d+\.\d+", line) for line in lines], float)
    assert table.shape == (8, 11)
    _, learned_counts, exact_counts, learned_burst, exact_burst = np.hsplit(table, [1, 4, 7, 9])
    np.testing.assert_allclose(learned_counts, exact_counts, atol=0.06)
    np.testing.assert_allclose(learned_burst, exact_burst, atol=0.06)
    assert set(exact_counts.argmax(axis=1)) == {0, 1, 2}


def test_the_exact_posterior_is_the_one_that_rejection_finds():
    random = np.random.default_rng(0)
    branch = random.integers(3, size=1_000_000)
    bursts = random.normal(demo.MEAN, demo.SPREAD, (len(branch), 4))
    total = (bursts * (np.arange(4) < demo.BURSTS.numpy()[branch, None])).sum(axis=1)
    kept = abs(random.normal(total, demo.NOISE) - 2.5) < 0.05

    counts, first = demo.exact(torch.tensor([2.5]), torch.tensor([1]))
    np.testing.assert_allclose(counts.probs[0], np.bincount(branch[kept]) / kept.sum(), atol=0.015)
    found = bursts[kept & (branch == 1), 0]
    np.testing.assert_allclose(
        [first.mean, first.stddev], [[found.mean()], [found.std()]], atol=0.015
    )
