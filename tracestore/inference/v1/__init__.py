"""Networks and checkpoints of format version 1. Their arithmetic must never change."""

from tracestore.inference.v1.core import Core
from tracestore.inference.v1.proposals import NetworkProposal
from tracestore.inference.v1.stored import content_of, core_for, load_core

__all__ = ["Core", "NetworkProposal", "content_of", "core_for", "load_core"]
