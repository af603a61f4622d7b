"""Shrinks the room for chunks and partials, so that a few hundred points already make a large square."""

import numpy as np

from tilemm.fusion import squares
from tilemm.plan import partials

ROOM = 64 << 10


def shrink_room(monkeypatch, room=ROOM):
    monkeypatch.setattr(squares, "CHUNK_BYTES", room)
    monkeypatch.setattr(partials, "PARTIAL_BYTES", room)


def eighths(*shape, dtype=np.float64, seed=0):
    """Multiples of 1/8 from -1 to 1."""
    return (np.random.default_rng([seed, *shape]).integers(-8, 9, shape) / 8).astype(dtype)
