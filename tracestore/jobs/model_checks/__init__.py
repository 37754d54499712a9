"""Runs a model to find out whether it has changed, or has state that no seed sets."""
