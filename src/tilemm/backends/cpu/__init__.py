"""Runs Problems on the host, through NumPy."""
