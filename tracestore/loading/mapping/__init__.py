"""Writing a dataset again with other observations."""
