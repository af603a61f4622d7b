"""The `tilemm` command."""
