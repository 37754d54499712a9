"""The order of an epoch: samplers, ranks and resuming."""
