"""Checks tilemm against float64, and races it against its peers. docs/performance.md gives the method."""
