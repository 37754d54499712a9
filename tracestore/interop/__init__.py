"""Models and datasets of other tools: pyprob, Pyro, WebDataset and plain arrays."""
