"""The inference network: what it is made from, its layers, and its saved file."""
