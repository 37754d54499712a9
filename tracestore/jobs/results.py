"""Describes the totals of a job, and warns of those that are suspect."""

from __future__ import annotations

import logging
import warnings
from pathlib import Path

from tracestore.messages import listed
from tracestore.storage.manifest.records import Job

logger = logging.getLogger(__name__)

_FEW_EFFECTIVE = 0.1


def report_totals(path: Path, job: Job) -> None:
    """Warns of values that aren't finite and of uneven weights, in a job that has just finished."""
    if job.totals is None:
        return
    if counts := job.totals.nonfinite:
        warnings.warn(f"{path}: values are NaN or infinite: {nonfinite_text(counts)}", stacklevel=2)
    if (size := job.totals.effective_sample_size) is not None:
        text = f"{path}: the weights have {weights_text(size, job.count)}"
        logger.info("%s", text)
        if size < _FEW_EFFECTIVE * job.count:
            warnings.warn(f"{text}, so whatever uses the weights rests on few traces", stacklevel=2)


def nonfinite_text(counts: dict[str, int]) -> str:
    """Describes how many values are NaN or infinite at each address, the commonest first."""
    commonest = sorted(counts, key=lambda address: -counts[address])
    return listed([f"{counts[address]:,} at {address!r}" for address in commonest])


def weights_text(size: float, count: int) -> str:
    return f"an effective sample size of {size:,.1f} in {count:,} traces"
