"""The kernels: their CUDA C++ in `cuda/` and `ptx/`, each family's config, and the epilogue's generator."""
