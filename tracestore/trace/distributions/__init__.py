"""Converts distributions to stored bytes and back."""
