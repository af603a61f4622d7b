"""torch models whose weights are quantised."""
