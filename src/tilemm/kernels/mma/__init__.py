"""Rung 4: tensor cores through mma.sync."""
