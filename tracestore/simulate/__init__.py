"""Runs models, and records their statements as traces."""
