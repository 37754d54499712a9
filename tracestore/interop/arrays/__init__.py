"""Imports and exports array and table files.

Each format has a reader that presents a file as named arrays, and one importer turns those into
traces.
"""
