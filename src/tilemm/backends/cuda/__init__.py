"""The CUDA runtime: NVRTC, the driver, and launches. cuda-bindings is imported on first use."""
