"""Implements the command line. Nothing outside this package prints or uses colour."""
