"""The user's function inside a kernel: its generator, and a driver for each layout of accumulators."""
