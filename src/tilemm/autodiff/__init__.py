"""From a Program to its forward and backward Programs."""
