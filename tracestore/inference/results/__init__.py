"""What inference returns."""
