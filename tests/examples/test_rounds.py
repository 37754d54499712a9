import numpy as np
import pytest

from examples import rounds


@pytest.mark.filterwarnings("ignore:.*effective sample size")
def test_a_second_round_improves_the_posterior_for_as_many_simulations(tmp_path):
    one_round, two_rounds = np.log(rounds.compare(tmp_path)).mean(0)
    assert two_rounds - one_round > np.log(1.5)
