"""Training a network: the loop, validation and checkpoints."""
