"""The kernels that run before or after a product."""
