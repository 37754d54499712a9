"""Bytes at rest: blocks, shelves, job records and the folders that hold them."""
