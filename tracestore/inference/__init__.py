"""From a dataset to a posterior: make a network, train it, and run the model with it."""

from tracestore.inference.network import InferenceNetwork
from tracestore.inference.sampling import posterior
from tracestore.inference.training import train

__all__ = ["InferenceNetwork", "posterior", "train"]
