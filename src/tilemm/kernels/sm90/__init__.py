"""Rung 5: Hopper's TMA and wgmma."""
