"""Helps the classics to run anywhere."""

import numpy as np

import tilemm as tm


def has_gpu():
    try:
        tm.matmul(np.ones(1), np.ones(1), device="cuda")
    except tm.DeviceError:
        return False
    return True
