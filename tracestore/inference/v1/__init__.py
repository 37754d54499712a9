"""Networks and checkpoints of format version 1. Their arithmetic must never change."""

from tracestore.inference.v1.core import V1Core
from tracestore.inference.v1.proposals import V1Proposal
from tracestore.inference.v1.stored import content_of, core_for, load_core

__all__ = ["V1Core", "V1Proposal", "content_of", "core_for", "load_core"]
