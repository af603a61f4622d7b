"""Where a stage runs: on a GPU, on the CPU through NumPy, or on the emulator."""
