"""What a user does with a posterior. The weights are far from equal, so ignoring them fails."""

import math
import pickle
import sys

import arviz
import matplotlib.pyplot as plt
import pytest
import torch
import torch.distributions as td
from torch.distributions import Normal

import tracestore as ts
from tracestore.inference import UnreliableError, posterior

RUNS = 20_000
#: Under `mixed`, z is Normal([1.2, -0.8], SPREAD), and the switch is on with this probability.
SPREAD, ON = math.sqrt(0.2), 0.8


def mixed(n):
    z = ts.sample("z", Normal(torch.zeros(n, 2), 1.0))
    ts.observe("y", Normal(z, 0.5))
    on = ts.sample("on", td.Bernoulli(torch.full([n], 0.5)))
    ts.observe("light", td.Bernoulli(0.2 + 0.6 * on))
    ts.sample("extra", td.Uniform(torch.zeros(n), 1.0), where=on > 0)
    ts.sample("rare", Normal(torch.zeros(n), 1.0), where=z[:, 0] > 2.6)
    ts.tag("sum", z.sum(1))


def infer(model, observed, runs=RUNS, **options):
    return posterior(
        model, None, observed, runs, **{"vectorize": runs, "seed": 0, "refine": 0} | options
    )


@pytest.fixture(scope="module")
def result():
    return infer(mixed, {"y": [1.5, -1.0], "light": 1.0})


@pytest.fixture(autouse=True)
def closed_figures():
    yield
    plt.close("all")


def test_values_are_those_of_the_runs_that_have_the_key(result):
    values, weights = result.values("extra")
    assert len(values) == sum("extra" in trace for trace in result.traces) < RUNS
    assert weights.sum() == pytest.approx(1) and weights @ values.double() == pytest.approx(
        0.5, abs=0.03
    )
    values, weights = result.values("z")
    torch.testing.assert_close((weights @ values.double()).float(), result.mean("z"))


def test_quantiles_are_weighted_and_stay_among_the_values(result):
    exact = Normal(torch.tensor([1.2, -0.8]), SPREAD).icdf(torch.tensor([[0.05], [0.5], [0.95]]))
    torch.testing.assert_close(result.quantile("z", [0.05, 0.5, 0.95]), exact, atol=0.07, rtol=0)
    assert result.quantile("z", 0.5).shape == (2,)
    assert result.quantile("on", [0, 0.15, 0.25, 1]).tolist() == [0, 0, 1, 1]
    assert result.quantile("extra", 0.9) == pytest.approx(0.9, abs=0.03)
    with pytest.raises(ValueError, match="level from 0 to 1"):
        result.quantile("z", 95)


def test_runs_without_weight_never_give_a_quantile():
    def model(n):
        top = ts.sample("top", td.Uniform(torch.zeros(n), 10.0))
        ts.observe("y", td.Uniform(top - 1, top + 1))

    low, high = infer(model, {"y": 5.0}, 2000).quantile("top", [0, 1])
    assert 4 <= low < 4.1 and 5.9 < high <= 6


def test_a_summary_has_the_exact_figures_and_withholds_those_of_too_few_runs(result):
    summary = result.summary()
    assert set(summary) == {"z[0]", "z[1]", "on", "extra", "rare", "sum"}
    row = summary["z[0]"]
    assert row[:4] == pytest.approx([1.2, SPREAD, 0.464, 1.936], abs=0.07)
    assert row.ess == pytest.approx(result.ess) and row.probability == pytest.approx(1)
    assert summary["extra"].probability == pytest.approx(ON, abs=0.03)
    assert math.isnan(summary["rare"].mean) and 0 < summary["rare"].probability < 0.01
    assert "too few runs" in str(summary) and list(result.summary("on")) == ["on"]
    for figure in result.values, result.plot, lambda key: result.quantile(key, 0.5):
        with pytest.raises(UnreliableError, match="'rare'"):
            figure("rare")


def test_the_monte_carlo_error_is_the_scatter_between_seeds():
    observed = {"y": [1.0, 0.0], "light": 1.0}
    rows = [infer(mixed, observed, 2000, seed=seed).summary("z")["z[0]"] for seed in range(60)]
    means, errors = torch.tensor([(row.mean, row.error) for row in rows]).T
    assert means.std() == pytest.approx(errors.mean().item(), rel=0.3)


def test_a_summary_shows_the_digits_that_matter():
    def model(n):
        time = ts.sample("time", Normal(torch.full([n], 1.7e9, dtype=torch.float64), 0.01))
        ts.tag("mass", (time - 1.7e9) * 1e-20 + 3e-19)
        ts.observe("y", Normal(time, 1.0))

    text = str(infer(model, {"y": 1.7e9}, 4000).summary())
    assert "1699999999.98" in text and "e-19" in text and "0.00000" not in text


def long(n):
    level = ts.sample("level", Normal(torch.zeros(n), 1.0))
    ts.sample("field", Normal(torch.arange(1000.0).expand(n, -1), 1.0))
    for step in range(30):
        ts.sample("x", Normal(torch.full([n], float(step)), 1.0))
    ts.observe("y", Normal(level, 1.0))


def test_a_thousand_latents_stay_readable():
    result = infer(long, {"y": 1.0}, 500)
    summary = result.summary()
    assert len(summary) == 1031 and summary["field[500]"].mean == pytest.approx(500, abs=0.3)
    lines = str(summary).splitlines()
    assert len(lines) < 15 and max(map(len, lines)) < 100
    assert all(
        any(line.startswith(label) for line in lines) for label in ("level", "field[999]", "x#30")
    )
    assert len(result.summary("x")) == 30

    _, field, steps = result.plot().axes
    for axes, label, count in (field, "field", 1000), (steps, "x", 30):
        medians = torch.tensor(axes.lines[0].get_ydata())
        assert axes.get_ylabel() == label and (medians - torch.arange(count)).abs().max() < 0.4
    assert result.to_arviz().posterior["x"].shape[2:] == (30,)


def test_series_keep_their_numbers_and_never_replace_one_another():
    def model(n):
        for year in range(1990, 2002):
            for name in f"b{year}", f"b_{year}", f"a_0_{year}", f"a_1_{year}":
                ts.sample(name, Normal(torch.full([n], float(year)), 0.1))
        ts.observe("y", Normal(ts.sample("draw", Normal(torch.zeros(n, 2), 1.0)), 1.0))

    result = infer(model, {"y": [0.0, 0.0]}, 300)
    draws = result.to_arviz().posterior
    assert set(draws) == {"b", "b_1990", "a_0", "a_1", "draw_"}
    assert draws["b"].sel(b_index=1995).mean() == pytest.approx(1995, abs=0.1)
    assert result.plot("a_1").axes[0].get_xlim() == (1990, 2001)
    assert list(result.summary("draw[1]")) == ["draw[1]"]
    with pytest.raises(KeyError, match="no run has 'c'; their choices and tags are 'b1990'"):
        result.summary("c")


def test_constants_and_nans_give_no_false_figures():
    def model(n):
        z = ts.sample("z", Normal(torch.zeros(n), 1.0))
        ts.tag("one", torch.ones(n))
        ts.tag("log", z.log())
        ts.observe("y", Normal(z, 1.0))

    result = infer(model, {"y": 1.0}, 2000)
    assert result.summary()["one"][:5] == (1, 0, 1, 1, 0) and result.quantile("log", 0.5).isnan()
    assert result.plot("log").axes[0].get_xlim()[1] > 0.5


def test_a_plot_has_weighted_histograms_bars_and_pairs(result, tmp_path):
    figure = result.plot(["z", "on"])
    titled = {axes.get_title(): axes for axes in figure.axes}
    assert len(figure.axes) == 6 and set(titled) == {"z[0]", "z[1]", "on", ""}
    assert [bar.get_height() for bar in titled["on"].patches] == pytest.approx(
        [1 - ON, ON], abs=0.03
    )
    density, edges, _ = titled["z[0]"].patches[0].get_data()
    assert density @ (edges[1:] ** 2 - edges[:-1] ** 2) / 2 == pytest.approx(1.2, abs=0.05)
    result.plot().savefig(tmp_path / "all.pdf")


def test_odd_names_and_constants_can_be_plotted(tmp_path):
    def model(n):
        ts.observe("y", Normal(ts.sample(r"$\broken{ $", Normal(torch.zeros(n), 1.0)), 1.0))
        ts.tag("half", torch.full([n], 0.5))
        ts.tag("count", td.Poisson(1e5).sample([n]))

    figure = infer(model, {"y": 0.0}, 500).plot()
    figure.savefig(tmp_path / "odd.png")
    assert len(figure.axes) == 6


def test_arviz_summarizes_and_plots_the_draws(result):
    data = result.to_arviz()
    table = arviz.summary(data, ["z", "on"])
    assert table["mean"].tolist() == pytest.approx([1.2, -0.8, ON], abs=0.05)
    assert table["ess_bulk"].max() < 1.3 * result.ess
    assert data.posterior["extra"].notnull().mean() == pytest.approx(ON, abs=0.03)
    assert "rare" not in data.posterior
    assert arviz.plot_posterior(data, ["z", "on"]).size == 3
    assert arviz.plot_pair(data, var_names=["z", "sum"]).size == 4


@pytest.mark.parametrize("package", ["matplotlib", "arviz"])
def test_a_missing_library_is_named(result, package, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match=f"pip install {package}"):
        result.plot() if package == "matplotlib" else result.to_arviz()


@pytest.mark.filterwarnings("ignore:.*effective sample size")
def test_a_saved_posterior_has_its_weights_and_a_folder_of_its_own(tmp_path):
    result = infer(mixed, {"y": [1.5, -1.0], "light": 1.0}, 2500)
    result.save(tmp_path / "saved")
    batch = ts.collate(ts.OfflineDataset(tmp_path / "saved"))
    assert torch.equal(batch.log_importance_weights, result.log_weights)
    assert torch.equal(batch["z"], result.values("z")[0])
    with pytest.raises(FileExistsError):
        result.save(tmp_path / "saved")


def with_inputs(n):
    dose = ts.covariate("dose", torch.rand(n))
    offset = ts.sample("offset", Normal(torch.zeros(n), 1.0), control=False)
    ts.sample("unused", Normal(torch.zeros(n), 1.0))
    ts.observe("y", Normal((offset + dose)[:, None], 1.0), torch.full([n, 4], 99.0))


def test_predictive_runs_keep_choices_and_covariates_and_draw_each_observed_number():
    runs = infer(with_inputs, {"dose": 5.0, "y": [6.0] * 4}).predictive(RUNS)
    assert (runs["dose"] == 5).all() and not runs.log_importance_weights.any()
    assert runs["y"].mean() == pytest.approx(5.8, abs=0.04)
    torch.testing.assert_close(runs["y"].T.cov(), 0.2 + torch.eye(4), atol=0.06, rtol=0)


def test_predictive_runs_follow_the_branches(result):
    runs = result.predictive(RUNS)
    assert runs["light"].mean() == pytest.approx(0.2 + 0.6 * ON, abs=0.02)
    assert torch.equal(runs.padded("extra")[1], runs["on"] > 0)


def test_predictive_runs_that_cannot_be_repeated_are_refused(result):
    def model():
        z = ts.sample("left" if torch.rand(()) < 0.5 else "right", Normal(0.0, 1.0))
        ts.observe("y", Normal(z, 1.0))

    with pytest.raises(ValueError, match="can't be repeated at '(left|right)'"):
        infer(model, {"y": 0.0}, 200, vectorize=None).predictive(50)
    copy = pickle.loads(pickle.dumps(result))
    assert torch.equal(copy.mean("z"), result.mean("z"))
    with pytest.raises(ValueError, match="need a model"):
        copy.predictive(10)
