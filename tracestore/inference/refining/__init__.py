"""Fits a proposal to one observation, from weighted runs of the model."""
