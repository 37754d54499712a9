"""Connects tracestore to other tools: pyprob, PPX, Pyro, sbi, BayesFlow and file formats."""
