"""Two products back to back on Hopper, with the matrix between them in registers."""
