"""Quantised arrays as users hold them, their checkpoints, and the torch models that are made of them."""
