"""Reads batches from a store. A sampler or a stream makes a plan, and the executor reads it."""
