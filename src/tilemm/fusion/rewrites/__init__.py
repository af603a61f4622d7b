"""Identities of the graph that are applied ahead of the cut. Each has a file, which states its conditions."""
