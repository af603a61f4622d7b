"""From a Program to a chain of fusions, each of which runs as one main kernel."""
