"""Implements `tracestore report`, which writes one self-contained page about a dataset."""
