"""From a Python function to a Program, and from a Program to stages. Knows nothing of devices."""
