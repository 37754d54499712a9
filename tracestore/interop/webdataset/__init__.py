"""Reads and writes WebDataset shards, without the webdataset package."""
