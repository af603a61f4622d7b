"""Divides an SM's registers between the Hopper kernel's warpgroups. All counts are of one thread.

The warpgroups start with even shares. Where the accumulators need more, the producers give theirs to the consumers.
"""

from __future__ import annotations

from tilemm.kernels.common.methods import Summing

MAX_ACCUMULATOR_REGISTERS = 208  # of the largest share
FITS_EVEN_SHARE, FITS_GROWN_SHARE = 64, 160  # registers of accumulators that leave any epilogue its room

_EVEN_SHARES = {1: 255, 2: 168, 3: 128}  # by the number of consumers. No thread can have more than the first.
_GROWN_SHARE = 232  # of two consumers, which leaves the producers 40
LARGEST_SHARE = 240  # and 24, the least that they can have
_GROWN_SHARE_OF_THREE = 160


def consumer_share(consumers: int, loop_registers: int, summing: Summing) -> int:
    if consumers == 3:
        return _GROWN_SHARE_OF_THREE
    if consumers == 1 or loop_registers <= FITS_EVEN_SHARE:
        return _EVEN_SHARES[consumers]
    # The producers of byte planes need more than the least.
    return _GROWN_SHARE if summing is Summing.BYTES or loop_registers <= FITS_GROWN_SHARE else LARGEST_SHARE


def is_grown(consumers: int, share: int) -> bool:
    return share > _EVEN_SHARES[consumers]


def producer_share(consumers: int, share: int) -> int:
    """What consumers with that share leave."""
    return (consumers + 1) * _EVEN_SHARES[consumers] - consumers * share
