"""Trains sbi's estimators on a stored dataset, which is read a batch at a time."""

from tracestore.interop.sbi.training import train

__all__ = ["train"]
