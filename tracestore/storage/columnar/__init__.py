"""Traces as columns: packing, rows, blocks and compression."""
