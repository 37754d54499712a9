"""The jobs as functions that return the dataset which they wrote."""
