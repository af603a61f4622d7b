"""Runs the GPU kernels on the host: the same source and plans, against a second wrapper layer in `host/`."""
