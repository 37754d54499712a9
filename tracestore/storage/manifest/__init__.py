"""Job records, and what they say that a folder holds."""
