"""What makes two calls of a model the same job."""

import functools
import logging
import re
from dataclasses import dataclass

import numpy as np
import torch
from torch.distributions import Categorical, Normal

from tests.jobs.rig import quick
from tracestore.simulate.model.identity import describe_call


@dataclass(slots=True)
class Settings:
    weights: torch.Tensor


class Detector:
    def __init__(self, layers):
        self.layers, self.log = layers, logging.getLogger("detector")

    @functools.cached_property
    def depth(self):
        return 2 * self.layers


def describe(value):
    return describe_call(quick, (value,), {}).public


def test_a_call_reads_like_one():
    call = describe_call(quick, (3,), {"b": [1], "a": "x"})
    assert re.fullmatch(r"tests.jobs.rig.quick\(3, a=<text \w{16}>, b=\[1]\)", call.public)
    assert describe_call(functools.partial(quick, 3), (), {}).public == describe(3)


def test_arguments_differ_even_where_their_reprs_agree():
    def values():
        middle = torch.zeros(5000)
        middle[2500] = 1
        for tensor in (torch.zeros(5000), middle):
            yield from (
                tensor,
                tensor.numpy(),
                tensor.tolist(),
                Settings(tensor),
                Normal(tensor, 1),
            )
        yield from (1, 1.0, True, "1", "2", None, Detector(1), Detector(2), np.array([None]))

    texts = list(map(describe, values()))
    assert len(set(texts)) == len(texts)
    assert texts == list(map(describe, values()))


def test_using_an_argument_does_not_change_it():
    prior, detector = Categorical(torch.ones(3)), Detector(3)
    before = describe([prior, detector])
    prior.log_prob(torch.tensor(0))
    assert detector.depth == 6
    logging.getLogger("detector.one.more")
    assert describe([prior, detector]) == before
