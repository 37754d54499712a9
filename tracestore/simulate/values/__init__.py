"""Where the values of a run come from: the prior, a proposal or the given observations."""
