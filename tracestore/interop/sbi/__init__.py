"""sbi: its trainers read their simulations from a dataset, a batch at a time."""

from tracestore.interop.sbi.training import train

__all__ = ["train"]
