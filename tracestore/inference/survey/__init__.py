"""Looks at a sample of a dataset, and draws up the blueprint of a network for it."""
