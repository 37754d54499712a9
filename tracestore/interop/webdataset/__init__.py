"""WebDataset shards, read and written without the webdataset package."""
