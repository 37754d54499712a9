"""Seeds every run by itself, including the generators that a model keeps."""
