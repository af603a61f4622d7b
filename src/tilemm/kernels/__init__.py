"""The kernels: a folder for each family, with its config beside its CUDA C++, and for what the families share."""
