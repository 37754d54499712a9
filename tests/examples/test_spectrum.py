import matplotlib.pyplot as plt
import pytest

from examples import spectrum


def test_the_number_of_peaks_agrees_with_the_grid(tmp_path):
    (shares, first), (exact_shares, exact_first) = spectrum.analyse(tmp_path, 10_000, 15_000, 30)
    plt.close("all")
    assert shares.tolist() == pytest.approx(exact_shares.tolist(), abs=0.04)
    assert first == pytest.approx(exact_first.item(), abs=0.003)
    assert (tmp_path / "posterior.png").exists() and (tmp_path / "fit.png").exists()
