"""Collecting these tests imports pyprob and Pyro, which would change what all the others test."""

from pathlib import Path
from unittest import mock

import pytest

from tracestore.simulate import runner
from tracestore.trace.distributions import codecs


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Elsewhere models run as in a program that has imported neither, not under Pyro's handler."""
    registered = codecs.added_codecs()
    with mock.patch.dict(runner._PLUGINS, clear=Path(__file__).parent not in item.path.parents):
        result = yield
    # Without the plug-in, a pickled model carries copies of Pyro's codecs, which replace them.
    codecs.install_codecs(registered)
    return result
