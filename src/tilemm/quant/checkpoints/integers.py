"""Integers that are packed into 32-bit words: GPTQ's layout and AWQ's, and what compressed-tensors shares with them."""

from __future__ import annotations

import numpy as np

from tilemm.ir import codes as code_types
from tilemm.ir.formats import Block
from tilemm.quant.checkpoints.layer import FLOATS, INDICES, Array, Layer, Weight, block_count, packed_weight

WORDS = ("int32", "uint32")
WORD_BITS = 32
_AWQ_NIBBLE_OF_COLUMN = [0, 4, 1, 5, 2, 6, 3, 7]  # in each eight


def read_gptq(layer: Layer) -> Weight:
    bits, group = layer.setting("bits", 4, (4, 8)), layer.group(["group_size"], 128)
    convention = layer.setting(["checkpoint_format", "format"], "gptq", ("gptq", "gptq_v2"))
    layer.setting("is_marlin_format", False, [False])
    per_word = WORD_BITS // bits
    words = layer.tensor("qweight", WORDS, (None, None))
    rows, columns, groups = words.shape[1], words.shape[0] * per_word, None
    if layer.setting("desc_act", False) or layer.key_of("g_idx"):
        groups = layer.tensor("g_idx", INDICES, (None,))
        if block_count(len(groups), per_word) != len(words):
            layer.reject("g_idx", f"has {len(groups)} entries, but qweight holds {columns} columns of {bits} bits")
        columns = len(groups)
    count = block_count(columns, group)
    scales = layer.tensor("scales", FLOATS, (count, rows)).T
    zeros = fields(layer.tensor("qzeros", WORDS, (count, block_count(rows, per_word))), bits)[:, :rows].T
    if convention == "gptq":  # it holds each zero less 1, with no carry into the next
        zeros = (zeros + 1) & (2**bits - 1)
    parts = {"codes": fields(words.T, bits)[:, :columns], "scales": scales, "zeros": zeros}
    if layer.setting("sym", True) and (zeros == 2 ** (bits - 1)).all():  # as the format has them anyway
        del parts["zeros"]
    return integer_weight(layer, bits, (1, group), parts, "g_idx", groups)


def read_awq(layer: Layer) -> Weight:
    bits, group = layer.setting(["bits", "w_bit"], 4, [4]), layer.group(["group_size", "q_group_size"], 128)
    layer.setting(["version", "format"], "gemm", ["gemm"])
    layer.setting("zero_point", True, [True])
    if layer.setting("backend", "") == "llm-awq":
        layer.refuse("backend", "llm-awq", "AutoAWQ's layout")

    def in_order(words: Array) -> Array:
        nibbles = fields(words, bits)
        return nibbles.reshape(*words.shape, 8)[..., _AWQ_NIBBLE_OF_COLUMN].reshape(nibbles.shape).T

    words = layer.tensor("qweight", WORDS, (None, None))
    count = block_count(words.shape[0], group)
    scales = layer.tensor("scales", FLOATS, (count, 8 * words.shape[1])).T
    zeros = in_order(layer.tensor("qzeros", WORDS, (count, words.shape[1])))
    return integer_weight(layer, bits, (1, group), {"codes": in_order(words), "scales": scales, "zeros": zeros})


def fields(words: Array, bits: int) -> Array:
    """The unsigned fields of each word, lowest first, along the last axis."""
    as_bytes = np.ascontiguousarray(words, words.dtype.newbyteorder("<")).view(np.uint8)
    return as_bytes if bits == 8 else code_types.INT4.unpacked(as_bytes)


def integer_weight(
    layer: Layer, bits: int, block: Block, parts: dict[str, Array], groups_name: str = "", groups: Array | None = None
) -> Weight:
    """The codes and the zeros are unsigned fields. `groups` has each column's group."""
    if bits == 8:  # from an offset of 128 to two's complement
        parts = parts | {name: (parts[name] ^ 0x80).view(np.int8) for name in ("codes", "zeros") if name in parts}
    if groups is not None:
        count = parts["scales"].shape[1]
        if groups.size and not 0 <= groups.min() <= groups.max() < count:
            layer.reject(groups_name, f"goes from {groups.min()} to {groups.max()}, but there are {count} groups")
        if block[1] and (groups != np.arange(len(groups)) // block[1]).any():
            block, parts = _sorted_by_group(parts, groups)
    return packed_weight(f"int{bits}", block, parts)


def _sorted_by_group(parts: dict[str, Array], groups: Array) -> tuple[Block, dict[str, Array]]:
    """Activation order. A group with fewer columns than the largest has some that nothing reads."""
    sizes, order = np.bincount(groups, minlength=parts["scales"].shape[1]), np.argsort(groups, kind="stable")
    width, places = int(sizes.max()), np.empty(len(groups), np.int32)
    places[order] = np.concatenate([number * width + np.arange(size) for number, size in enumerate(sizes)])
    codes = np.zeros((len(parts["codes"]), (len(sizes) - 1) * width + max(1, sizes[-1])), parts["codes"].dtype)
    codes[:, places] = parts["codes"]
    return (1, width), parts | {"codes": codes, "places": places[None]}
