"""The generators that a model holds get streams that differ from one another."""

import collections

import numpy as np
import pytest

import tracestore as ts


# The search numbers the generators in a list, and names those in a deque by their paths.
@pytest.mark.parametrize("container", [list, collections.deque])
def test_generators_of_one_kind_draw_different_numbers_in_a_run(container):
    generators = container(np.random.default_rng(0) for _ in range(3))

    def model():
        ts.tag("draws", np.array([each.random() for each in generators]))

    draws = [trace["draws"].tolist() for trace in ts.OnlineDataset(model, 4, seed=0)]
    assert len(np.unique(draws)) == 12
