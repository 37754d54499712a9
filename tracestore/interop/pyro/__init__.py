"""Pyro: its models are recorded unchanged, and stored traces replay and train its CSIS.

Importing this package also teaches tracestore the families that only Pyro has.
"""

from tracestore.interop.pyro.csis import OfflineCSIS
from tracestore.interop.pyro.sites import to_pyro_trace

__all__ = ["OfflineCSIS", "to_pyro_trace"]
