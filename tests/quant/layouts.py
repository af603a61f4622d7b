"""Writes layers in the layouts of makers whose packages need a GPU."""

import numpy as np


def compressed_config(format="pack-quantized", targets=("Linear",), **weights):
    groups = {"group_0": {"targets": list(targets), "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


def random_integers(rows, groups, count, bits=4, seed=0):
    """Codes, zeros and scales, each with a row for each n, and the weight that they mean."""
    random = np.random.default_rng(seed)
    codes, zeros = (random.integers(0, 2**bits, (rows, columns)) for columns in (len(groups), count))
    zeros[::5], scales = 0, random.uniform(0.002, 0.02, (rows, count)).astype(np.float16)
    return codes, zeros, scales, ((codes - zeros[:, groups]) * scales[:, groups].astype(np.float64)).astype(np.float16)


def in_words(fields, bits=4, order=None):
    """Along the last axis. `order` is the column that each field of a word holds."""
    order = order or range(32 // bits)
    packed = sum(fields[:, column :: len(order)] << bits * place for place, column in enumerate(order))
    return np.ascontiguousarray(packed.astype(np.uint32).view(np.int32))


def gptq_tensors(codes, zeros, scales, groups, bits=4, convention="gptq"):
    held = (zeros - 1) % 2**bits if convention == "gptq" else zeros
    return {
        "qweight": in_words(codes, bits).T.copy(),
        "qzeros": in_words(held.T, bits),
        "scales": scales.T.copy(),
        "g_idx": groups.astype(np.int32),
    }


def awq_tensors(codes, zeros, scales):
    qweight, qzeros = (in_words(fields.T, order=[0, 2, 4, 6, 1, 3, 5, 7]) for fields in (codes, zeros))
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T.copy()}
