"""A `tm.Config` that 0.1.0 pickled names this module."""

from tilemm.options import Config

__all__ = ["Config"]
