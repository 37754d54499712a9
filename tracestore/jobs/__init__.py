"""What writes or checks a dataset."""
