"""Reads local and remote folders, downloads files, and writes files atomically."""
