"""The jobs that write, sort, check and repair datasets."""
