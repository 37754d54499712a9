"""A batch and its views."""
