"""What is recorded of the values that users' own code makes."""

import numpy as np
import pandas
import pytest
import scipy.stats
import torch
from torch.distributions import Normal

import tracestore as ts


def test_a_choice_that_the_model_drew_is_recorded_and_returned_as_it_is():
    drawn = np.array([0.5, 1.5])

    def model():
        assert ts.sample("free", None, value=drawn) is drawn
        assert ts.sample("known", Normal(0.0, 2.0), value=0.25) == 0.25

    model()
    trace = ts.record(model, prior_inflation=True)
    assert trace["free"].tolist() == [0.5, 1.5] and trace.variable("free").distribution is None
    assert trace["known"] == 0.25 and trace.variable("known").distribution.scale == 2
    assert (trace.length_controlled, trace.log_importance_weight) == (2, 0)


@pytest.mark.parametrize("statement", [ts.sample, ts.observe])
def test_a_scipy_distribution_is_refused_with_what_to_write(statement):
    with pytest.raises(TypeError, match=r"\('x', None, value=distribution.rvs\(\)\)"):
        statement("x", scipy.stats.norm())


def test_a_choice_needs_a_distribution_or_a_value():
    with pytest.raises(TypeError, match="not a NoneType"):
        ts.sample("x", None)


@pytest.mark.parametrize("value", [1e39, -1e39, 1e-46, [1.0, 1e39], [[0.0], [1e-50]]])
def test_python_floats_that_float32_loses_are_refused(value):
    with pytest.raises(ts.UnstorableError, match="'x'.*doesn't fit torch.float32.*float64"):
        ts.record(lambda: ts.observe("x", None, value))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "value", [0.0, float("inf"), [1.0, 1e-20, 1e-60], [1e-30, 0.0, float("nan")], np.array(1e300)]
)
def test_other_floats_are_not(value):
    stored = ts.record(lambda: ts.observe("x", None, value))["x"]
    torch.testing.assert_close(stored, torch.as_tensor(value), equal_nan=True)


@pytest.mark.parametrize("index", [["a", "b"], [1, 0], pandas.date_range("2020", periods=2)])
def test_pandas_objects_are_read_by_position(index):
    series = pandas.Series([1.0, 2.0], index)

    def model():
        ts.sample("z", None, value=series)
        ts.observe("x", None, series)
        ts.observe("table", None, pandas.DataFrame({"p": series, "q": [3, 4]}))
        ts.tag("t", series)

    trace = ts.record(model)
    assert trace["z"].tolist() == trace["x"].tolist() == trace["t"].tolist() == [1, 2]
    assert trace["table"].tolist() == [[1, 3], [2, 4]]


def test_a_series_of_text_is_refused():
    with pytest.raises(ts.UnstorableError, match="observed 'x'"):
        ts.record(lambda: ts.observe("x", None, pandas.Series(["a"])))


def test_numbers_of_several_pandas_types_are_numbers():
    table = pandas.DataFrame({"n": pandas.array([2], "Int64"), "on": [True], "name": ["a"]})
    for value in (table[["n", "on"]], table.iloc[0][["n", "on"]]):
        trace = ts.record(lambda v: [ts.observe("x", None, v), ts.tag("t", v)], args=(value,))
        assert trace["x"].ravel().tolist() == trace["t"].ravel().tolist() == [2, 1]


def test_a_complex_number_that_overflows_is_refused():
    with pytest.raises(ts.UnstorableError, match="doesn't fit"):
        ts.record(lambda: ts.observe("x", None, 1e39 + 0j))
