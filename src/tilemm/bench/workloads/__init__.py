"""Suites of real workloads: torch functions and models, run as they are, compiled, and with tilemm.

Each suite is a module here with a list `WORKLOADS`. All of them need torch, so they are imported on demand.
"""

SUITES = ("layers", "models", "experts", "quantised", "science", "streams")
