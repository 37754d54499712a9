import math

import pytest
import torch
from torch import nn

from tracestore.inference.training.averaging import AveragedWeights
from tracestore.inference.training.schedule import Schedule


def follow(loss_at, scored_batches=1):
    """Returns the steps of a schedule's evaluations, and its share of the rate at each."""
    schedule, shares, steps = Schedule(), {}, 0
    while not schedule.is_over:
        steps += 1
        if schedule.is_due(steps, scored_batches):
            schedule.record(steps, loss_at(steps))
            shares[steps] = schedule.rate_share(steps)
    return shares


@pytest.mark.parametrize("turn", [100, 10_000])
def test_the_rate_is_cut_and_the_run_ends_only_after_the_loss_has_stopped_falling(turn):
    shares = follow(lambda steps: abs(math.log(steps / turn)))
    assert {share for steps, share in shares.items() if turn / 2 < steps <= turn} == {1}
    assert turn < max(shares) < 3 * turn + 500 and shares[max(shares)] < 0.5


@pytest.mark.parametrize("loss_at", [lambda n: 10 / n**0.5, lambda n: -n, lambda n: math.inf])
def test_every_run_ends_after_few_evaluations_that_take_a_small_share_of_it(loss_at):
    shares = follow(loss_at, scored_batches=32)
    assert len(shares) < 150 and 32 / 3 * len(shares) < 0.1 * max(shares)


def test_the_average_follows_the_end_of_the_run_and_is_applied_only_for_a_while():
    layer = nn.BatchNorm1d(1)
    average = AveragedWeights(layer)
    for steps in range(1, 1001):
        for tensor in (layer.weight.data, layer.running_mean):
            tensor.fill_(steps)
        average.update(steps)
    with average.applied():
        assert 700 < layer.weight.item() < 990 and torch.equal(layer.weight, layer.running_mean)
    assert layer.weight.item() == layer.running_mean.item() == 1000
