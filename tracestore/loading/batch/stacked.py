"""Makes a batch from tensors that have one row for each trace."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from tracestore.loading.batch.batch import Batch
from tracestore.storage.columnar.bulk import pack_statements
from tracestore.trace.distributions.codecs import capture_distribution
from tracestore.trace.executed import Executed, byte_rows
from tracestore.trace.site import make_site
from tracestore.trace.values import capture_numeric


class Stacked(NamedTuple):
    """A variable that every trace has, with its values, [n, ...], and the prior of them all."""

    address: str
    name: str | None
    kind: str
    values: Tensor
    prior: Any = None


def batch_from(variables: Sequence[Stacked], count: int) -> Batch:
    """Returns `count` traces, each of which has the variables in their given order."""
    statements = []
    for address, name, kind, values, prior in variables:
        (_, dtype, (_, *shape)), data = capture_numeric(values.detach())
        family, parameters = (None, b"") if prior is None else capture_distribution(prior)
        site = make_site(address, name, kind, ("tensor", dtype, tuple(shape)), family, ())
        rows = np.frombuffer(data, np.uint8).reshape(count, site.value_size)
        statements.append(Executed([site], rows, [byte_rows(parameters, 1)]))
    return Batch(pack_statements(statements, np.zeros(count), 0, 0, None), np.arange(count))
