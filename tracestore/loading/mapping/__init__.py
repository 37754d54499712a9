"""Copies a dataset with other observations, which a user's function computes."""
