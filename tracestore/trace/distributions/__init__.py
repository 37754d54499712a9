"""How distributions are stored."""
