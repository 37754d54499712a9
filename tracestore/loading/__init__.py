"""What feeds training: datasets, batches, samplers, streams and the loader."""
