"""Each maker's layout, from examples that were worked by hand or went through the maker's own packer."""

import json
import pickle

import ml_dtypes
import numpy as np
import pytest
import torch
from harness import ROOT, normal
from layouts import awq_tensors, compressed_config, gptq_tensors, random_integers
from safetensors.numpy import load_file

import tilemm as tm

VALUES = [-4, -3.5, -3, -2.5, 0, 0.5, 3, 3.5]  # of the codes 0, 1, 2, 3, 8, 9, 14 and 15, with zero 8 and scale 0.5
E2M1_BYTES = [0xF1, 0xA3]  # 0.5, -6, 1.5, -1
GPTQ, AWQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}, {"quant_method": "awq", "group_size": 32}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}


def words(value, *shape):
    return np.full(shape, value, np.uint32).view(np.int32)


def halves(*shape):
    return np.full(shape, 0.5, np.float16)


def read(tensors, config):
    return tm.Quantized.from_checkpoint(tensors, config).dequantize()


@pytest.mark.parametrize(
    ("more", "zeros"), [({}, 0x77777777), ({"bits": 4.0}, 0x77777777), ({"checkpoint_format": "gptq_v2"}, 0x88888888)]
)
def test_gptqs_example(more, zeros):
    tensors = {"qweight": words(0xFE983210, 1, 8), "qzeros": words(zeros, 1, 1), "scales": halves(1, 8)}
    np.testing.assert_array_equal(read(tensors, GPTQ | more), np.float16([VALUES] * 8), strict=True)


def test_awqs_example():
    tensors = {"qweight": words(0xF931E820, 3, 1), "qzeros": words(0x88888888, 1, 1), "scales": halves(1, 8)}
    np.testing.assert_array_equal(read(tensors, AWQ | {"version": "GEMM"}).T, [VALUES] * 3)


def test_compressed_tensors_example():
    tensors = {
        "weight_packed": words(0xFE983210, 8, 1),
        "weight_scale": halves(8, 1),
        "weight_zero_point": words(0xB8888887, 1, 1),
        "weight_shape": np.array([8, 7]),
    }
    expected = np.array(VALUES[:7]) - np.array([[-1, 0, 0, 0, 0, 0, 0, 3]]).T / 2
    np.testing.assert_array_equal(
        read(tensors, compressed_config(num_bits=4, group_size=-1, symmetric=False)), expected
    )


@pytest.mark.parametrize("prefix", ["", "gate_up_proj_", "mlp1_weight."])
def test_mxfp4s_example_and_the_ends_of_its_scales(prefix):
    blocks, scales = np.tile(np.uint8(E2M1_BYTES), (3, 1, 1, 8)), np.uint8([125, 0, 255]).reshape(3, 1, 1)
    got = read({f"{prefix}blocks": blocks, f"{prefix}scales": scales}, {"quant_method": "mxfp4"})
    expected = np.tile([0.5, -6, 1.5, -1], 8) * np.reshape([0.25, 2.0**-127, np.nan], (3, 1, 1))
    assert got.dtype == tm.bfloat16
    np.testing.assert_array_equal(got.astype(np.float64), expected)


def test_nvfp4s_example_from_both_makers():
    codes, scale = np.uint8([E2M1_BYTES]), np.uint8([[0x44]]).view(tm.float8_e4m3fn)
    ours = {"weight": codes, "weight_scale": scale, "weight_scale_2": np.array(0.25, np.float32)}
    theirs = {"weight_packed": codes, "weight_scale": scale, "weight_global_scale": np.float32([4])}
    for got in (read(ours, NVFP4), read(theirs, compressed_config("nvfp4-pack-quantized", type="float", num_bits=4))):
        assert got.tolist() == [[0.375, -4.5, 1.125, -0.75]]


def test_nvfp4s_scales_do_not_overflow_float16():
    tensors = {"weight": np.full((2, 32), 0x77, np.uint8), "weight_scale_2": np.float32([2**-10])}
    w = tm.Quantized.from_checkpoint(tensors | {"weight_scale": np.uint8([[0x7E] * 4, [0] * 4])}, NVFP4)
    assert (np.ones((1, 64), np.float16) @ w.T).tolist() == [[168, 0]]


@pytest.mark.parametrize("scale_type", [np.float32, ml_dtypes.float8_e8m0fnu])
def test_fine_grained_fp8_multiplies_and_has_partial_blocks(scale_type):
    weight = np.full((131, 130), 0xC4, np.uint8).view(tm.float8_e4m3fn)
    tensors = {"weight": weight, "weight_scale_inv": np.array([[1, 2], [0.25, 4]]).astype(scale_type)}
    got = read(tensors, {"quant_method": "fp8"})
    assert got.dtype == (np.float32 if scale_type is np.float32 else tm.bfloat16)
    assert got[np.ix_([127, 130], [5, 128])].tolist() == [[-3, -6], [-0.75, -12]]


@pytest.mark.parametrize(("groups", "expected"), [(np.arange(64) // 32, 176), (np.arange(64) % 2, 32)])
def test_activation_order(groups, expected):
    scales = np.float16([[1] * 8, [10] * 8])
    tensors = {"qweight": words(0x99999999, 8, 8), "qzeros": words(0x77777777, 2, 1), "scales": scales, "g_idx": groups}
    w = tm.Quantized.from_checkpoint(tensors, GPTQ | {"desc_act": True})
    assert (np.float16(np.arange(64) % 2 == 0) @ w.T == expected).all()


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("convention", ["gptq", "gptq_v2"])
@pytest.mark.parametrize("order", ["none", "shuffled", "uneven"])
def test_random_gptq_layers(bits, convention, order):
    """Some zeros are 0, which the first convention wraps around."""
    random, groups = np.random.default_rng(0), np.arange(72) // 32
    groups = {"none": groups, "shuffled": random.permutation(groups), "uneven": random.integers(0, 2, 72)}[order]
    *integers, expected = random_integers(24, groups, 3, bits)
    config = GPTQ | {"bits": bits, "format": convention, "desc_act": order != "none", "sym": False}
    w = tm.Quantized.from_checkpoint(gptq_tensors(*integers, groups, bits, convention), config)
    for same in (w, pickle.loads(pickle.dumps(w))):
        np.testing.assert_array_equal(same.dequantize(), expected, strict=True)
    np.testing.assert_array_equal(w[8:].dequantize(), expected[8:])


def test_a_random_awq_layer_stays_in_its_library():
    *integers, expected = random_integers(24, np.arange(72) // 32, 3)
    got = read({name: torch.tensor(array) for name, array in awq_tensors(*integers).items()}, AWQ)
    torch.testing.assert_close(got, torch.tensor(expected), rtol=0, atol=0)


GOOD = gptq_tensors(*random_integers(8, np.arange(64) // 32, 2)[:3], np.arange(64) // 32)
OWN, OWN_CONFIG = tm.quantize(normal(8, 64), "int4", group=32).to_checkpoint()


def described(**changes):
    text = json.dumps(json.loads(OWN["description"].tobytes()) | changes)
    return OWN | {"description": np.frombuffer(text.encode(), np.uint8)}


def without(tensors, name):
    return {key: value for key, value in tensors.items() if key != name}


@pytest.mark.parametrize(
    ("tensors", "config", "words"),
    [
        (GOOD, {}, "qweight.*quant_method is None"),
        (GOOD, None, "quantization_config"),
        (GOOD, {"quant_method": "hqq"}, "qweight.*'hqq'"),
        (GOOD, GPTQ | {"bits": 3}, "qweight.*bits=3"),
        (GOOD, GPTQ | {"checkpoint_format": "marlin"}, "qweight.*'marlin'"),
        (GOOD, GPTQ | {"group_size": 0}, "group_size=0"),
        (GOOD, without(GPTQ, "group_size"), r"scales has shape \(2, 8\).*\(1, 8\)"),
        (GOOD, AWQ, "scales has shape"),
        (GOOD, AWQ | {"version": "gemv"}, "qweight.*'gemv'"),
        (without(GOOD, "qzeros"), GPTQ, "qzeros is missing"),
        (without(GOOD, "g_idx"), GPTQ | {"desc_act": True}, "g_idx is missing"),
        (GOOD | {"g_idx": GOOD["g_idx"] + 1}, GPTQ, "g_idx goes from 1 to 2"),
        (GOOD | {"g_idx": GOOD["g_idx"][:40]}, GPTQ, "g_idx has 40"),
        (GOOD | {"qweight": GOOD["qweight"].astype(np.float32)}, GPTQ, "qweight is float32"),
        (GOOD | {"scales": [1.0]}, GPTQ, "scales is a list"),
        ({f"{layer}.{key}": x for layer in "ab" for key, x in GOOD.items()}, GPTQ, "Both a.qweight and b.qweight"),
        ({"weight_packed": 0}, compressed_config(num_bits=3), "weight_packed.*num_bits=3"),
        ({"weight_packed": 0}, compressed_config("marlin-24"), "weight_packed.*'marlin-24'"),
        ({"weight_packed": 0}, compressed_config() | {"transform_config": {"config_groups": {}}}, "transform_config"),
        ({"weight_packed": 0}, compressed_config() | {"sparsity_config": "2:4"}, "sparsity_config='2:4'"),
        ({"weight_packed": 0}, compressed_config(targets=[1]), r"targets=\[1\]"),
        ({"weight_packed": 0}, compressed_config(targets=["re:("]), "valid regular expressions"),
        ({"weight": 0}, {"quant_method": "bitsandbytes", "load_in_4bit": True}, "weight.*'fp4'"),
        ({"weight": 0}, NVFP4 | {"quant_algo": "NVFP4_AWQ"}, "weight.*nvfp4_awq"),
        (OWN, OWN_CONFIG | {"version": 2}, "version 2.*Upgrade"),
        (described(version=2), OWN_CONFIG, "version 2.*Upgrade"),
        (described(block=[1, 0]), OWN_CONFIG, "description describes no"),
        (described(block=[1, 16]), OWN_CONFIG, "scales has shape"),
        (OWN | {"description": OWN["description"][:9]}, OWN_CONFIG, "description is damaged"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(tensors, config, words):
    with pytest.raises(tm.Error, match=words):
        tm.Quantized.from_checkpoint(tensors, config)


def test_what_version_1_stored_is_still_read():
    stored = load_file(ROOT / "tests/stored/quantized_v1.safetensors")
    names = {key.partition(".")[0] for key in stored}
    assert len(names) == 7
    for name in names:
        tensors = {key.removeprefix(f"{name}."): x for key, x in stored.items() if key.startswith(f"{name}.")}
        np.testing.assert_array_equal(read(tensors, OWN_CONFIG).astype(np.float32), tensors["expected"])
    pickled = pickle.loads((ROOT / "tests/stored/quantized_v1.pickle").read_bytes())
    np.testing.assert_array_equal(pickled.dequantize().astype(np.float32), stored["gptq.expected"])
