"""Defines traces and variables, and how their values and distributions are stored as bytes."""
