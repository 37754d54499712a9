"""From a dataset to a posterior: make a network, train it, and run the model with it."""

from tracestore.inference.network.network import InferenceNetwork
from tracestore.inference.results.errors import UnreliableError
from tracestore.inference.results.posterior import Posterior
from tracestore.inference.sampling.calibration import calibration
from tracestore.inference.sampling.posterior import posterior
from tracestore.inference.training.loop import train

__all__ = ["InferenceNetwork", "Posterior", "UnreliableError", "calibration", "posterior", "train"]
