"""Reads text tables, such as CSV files, in the many layouts that people and programs save."""
