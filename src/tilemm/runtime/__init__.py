"""A call of a fused function: from its arguments, through the caches, to a backend."""
