"""Turns the statements of a run into a trace, or those of a vectorized run into many."""
