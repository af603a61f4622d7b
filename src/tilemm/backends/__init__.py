"""Where a chain runs: on a GPU, on the CPU through NumPy, or on the emulator."""
