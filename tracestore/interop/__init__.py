"""Models and datasets of other tools: pyprob, Pyro, WebDataset, arrays and tables."""
