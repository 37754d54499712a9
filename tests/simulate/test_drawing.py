import pytest
import torch
from torch.distributions import Categorical, Gamma, Normal, Uniform

from tracestore.simulate.values.drawing import draw


class Shifted(Normal):
    def sample(self, sample_shape=()):
        return super().sample(sample_shape) + 1


def reassigned(distribution, **fields):
    vars(distribution).update(fields)
    return distribution


GRID = torch.linspace(0.1, 3, 120).reshape(10, 12)
PARAMETERS = [
    torch.tensor(0.3),
    torch.tensor(0.3, requires_grad=True),
    GRID,
    GRID.T,
    GRID[0, ::2],
    GRID[0].double(),
    GRID[0].bfloat16(),
    GRID[:1, :1],
]
DISTRIBUTIONS = [
    *(Normal(each, 2.0) for each in PARAMETERS),
    *(Normal(-1.0, each) for each in PARAMETERS),
    *(Uniform(each, 7.0) for each in PARAMETERS),
    *(Uniform(torch.tensor(-1.7), each) for each in PARAMETERS),
    *(Categorical(each) for each in PARAMETERS[2:]),
    *(Categorical(logits=each) for each in PARAMETERS[2:]),
    Categorical(torch.ones(3, requires_grad=True)),
    Normal(0.0, 1.0).expand([3, 20]),
    Uniform(0.0, 1.0).expand([3, 20]),
    Normal(torch.zeros(0), 1.0),
    reassigned(Normal(GRID, 1.0), loc=torch.tensor(5.0), scale=torch.tensor(1.0)),
    Shifted(0.0, 1.0),
    Gamma(1.0, 1.0),
]


@pytest.mark.parametrize("distribution", DISTRIBUTIONS, ids=lambda each: type(each).__name__)
def test_a_draw_is_the_one_that_torch_would_make(distribution):
    for seed in range(20):
        torch.manual_seed(seed)
        theirs, state = distribution.sample(), torch.get_rng_state()
        torch.manual_seed(seed)
        ours = draw(distribution)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
        assert not ours.requires_grad and torch.equal(torch.get_rng_state(), state)
