"""Records Pyro models unchanged, converts stored traces for Pyro, and trains its CSIS on them.

Importing this package also registers codecs for the families that only Pyro has.
"""

from tracestore.interop.pyro.csis import OfflineCSIS
from tracestore.interop.pyro.sites import to_pyro_trace

__all__ = ["OfflineCSIS", "to_pyro_trace"]
