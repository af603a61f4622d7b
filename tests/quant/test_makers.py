"""Each maker's own package quantises a real model's layers, and tilemm must read the same values as it does."""

import pytest
import torch
from safetensors import safe_open

import tilemm as tm
import tilemm.torch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS = "self_attn.k_proj", "mlp.down_proj"  # K is 576 and 1536


@pytest.fixture(scope="module")
def weights():
    hub = pytest.importorskip("huggingface_hub")
    try:
        file = safe_open(hub.hf_hub_download(MODEL, "model.safetensors"), "pt")
    except OSError:
        pytest.skip("the model hub cannot be reached")
    return [file.get_tensor(f"model.layers.11.{name}.weight")[:192].clone() for name in LAYERS]


def assert_same(got, expected, share_a_bit_off=0.0):
    """A few may be one place off, where the maker divides by what tilemm multiplies by."""
    got = got.to(expected.dtype)
    torch.testing.assert_close(got, expected, rtol=torch.finfo(got.dtype).eps if share_a_bit_off else 0, atol=0)
    assert (got != expected).float().mean() <= share_a_bit_off


# ---- compressed-tensors

INT4 = {"num_bits": 4, "strategy": "group", "group_size": 64}
FP4 = {"num_bits": 4, "type": "float"}
SCHEMES = {
    "int4": ("pack-quantized", INT4),
    "int4 with zeros": ("pack-quantized", INT4 | {"symmetric": False}),
    "packed int8 with zeros": ("pack-quantized", {"strategy": "channel", "symmetric": False}),
    "int8": ("int-quantized", {"strategy": "channel"}),
    "int8 by tensor, with a zero": ("int-quantized", {"symmetric": False}),
    "float8 by tensor": ("float-quantized", {"type": "float"}),
    "float8 by row": ("float-quantized", {"type": "float", "strategy": "channel"}),
    "float8 by block": ("float-quantized", {"type": "float", "strategy": "block", "block_structure": [64, 64]}),
    "mxfp4": ("mxfp4-pack-quantized", FP4 | {"group_size": 32, "scale_dtype": torch.uint8}),
    "nvfp4": (
        "nvfp4-pack-quantized",
        FP4 | {"strategy": "tensor_group", "group_size": 16, "scale_dtype": torch.float8_e4m3fn},
    ),
}


def compressed(model, name):
    """The package leaves the ranges to its caller, and does all the rest."""
    package = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import utils

    layout, weights = SCHEMES[name]
    scheme = {"targets": ["Linear"], "weights": weights}
    package.apply_quantization_config(
        model, package.QuantizationConfig(config_groups={"0": scheme}, ignore=["lm_head"])
    )
    for layer in (module for module in model.modules() if hasattr(module, "weight_scale")):
        shape = torch.atleast_2d(layer.weight_scale).shape
        blocks = layer.weight.data.unflatten(0, (shape[0], -1)).unflatten(2, (shape[1], -1))
        low, high, whole = blocks.amin((1, 3)), blocks.amax((1, 3)), None
        if name == "nvfp4":
            layer.weight_global_scale.data = whole = utils.generate_gparam(low.min(), high.max())
        scale, zero = utils.calculate_qparams(low, high, layer.quantization_scheme.weights, whole)
        layer.weight_scale.data.copy_(scale.view_as(layer.weight_scale))
        layer.weight_zero_point.data.copy_(zero.view_as(layer.weight_zero_point))
    compressor = ModelCompressor.from_pretrained_model(model, layout)
    compressor.compress_model(model)
    return compressor


@pytest.mark.parametrize("name", SCHEMES)
def test_compressed_tensors(weights, name):
    model = torch.nn.ModuleList(torch.nn.Linear(*weight.T.shape, bias=False, dtype=weight.dtype) for weight in weights)
    model.load_state_dict({f"{number}.weight": weight for number, weight in enumerate(weights)})
    compressor = compressed(model, name)
    config = compressor.quantization_config.model_dump(mode="json")
    read = [tm.Quantized.from_checkpoint(layer.state_dict(), config).dequantize() for layer in model]
    compressor.decompress_model(model)
    for got, layer, weight in zip(read, model, weights, strict=True):
        assert_same(got, layer.weight.data, 0.02 if name == "nvfp4" else 0)
        assert 0 < (got - weight).norm() < 0.15 * weight.norm()


# ---- bitsandbytes


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize(("size", "storage"), [(64, torch.uint8), (128, torch.bfloat16)])
def test_bitsandbytes(weights, is_nested, size, storage):
    """Blocks of 128 cross from one row of 576 into the next."""
    functional = pytest.importorskip("bitsandbytes").functional
    config = {"quant_method": "bitsandbytes", "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": is_nested}
    for weight in weights:
        options = {"blocksize": size, "compress_statistics": is_nested, "quant_storage": storage}
        held, state = functional.quantize_4bit(weight, quant_type="nf4", **options)
        tensors = {"weight": held} | {f"weight.{key}": x for key, x in state.as_dict(packed=True).items()}
        expected = functional.dequantize_4bit(held, state)
        assert_same(tm.Quantized.from_checkpoint(tensors, config).dequantize(), expected)
        if size == 64 and not is_nested:
            assert (tm.quantize(weight, "nf4").dequantize() != expected).float().mean() < 1e-4


# ---- torchao


def test_torchaos_mxfp4(weights):
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    for weight in weights:
        theirs = mx.MXTensor.to_mx(weight, torch.float4_e2m1fn_x2)
        scales = theirs.scale.reshape(len(weight), -1)
        tensors = {"blocks": theirs.qdata.view(torch.uint8).unflatten(1, (-1, 16)), "scales": scales}
        for ours in (tm.Quantized.from_checkpoint(tensors, {"quant_method": "mxfp4"}), tm.quantize(weight, "mxfp4")):
            assert_same(ours.dequantize(), theirs.dequantize(weight.dtype))


def test_torchaos_nvfp4(weights):
    nvfp4 = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
    for weight in weights:
        whole = nvfp4.per_tensor_amax_to_scale(weight.abs().max())
        theirs = nvfp4.NVFP4Tensor.to_nvfp4(weight, per_tensor_scale=whole)
        tensors = {"weight": theirs.qdata, "weight_scale": theirs.scale, "weight_scale_2": whole}
        ours = tm.Quantized.from_checkpoint(tensors, {"quant_method": "modelopt", "quant_algo": "NVFP4"})
        assert_same(ours.dequantize(), expected := theirs.dequantize(torch.float32).bfloat16())
        assert (tm.quantize(weight, "nvfp4").dequantize() != expected).float().mean() < 0.01


def test_torchaos_float8_blocks(weights):
    quantization = pytest.importorskip("torchao.quantization")
    weight = weights[1][:128].float()
    theirs = quantization.Float8Tensor.from_hp(weight, granularity=quantization.PerBlock([128, 128]))
    read = tm.Quantized.from_checkpoint(
        {"weight": theirs.qdata, "weight_scale_inv": theirs.scale}, {"quant_method": "fp8"}
    )
    for ours in (read, tm.quantize(weight, "float8", block=(128, 128))):
        assert_same(ours.dequantize(), theirs.dequantize())


# ---- Whole folders, as the makers save them


@pytest.mark.parametrize("maker", ["compressed-tensors", "bitsandbytes"])
def test_a_folder_gives_the_makers_logits(maker, tmp_path):
    transformers, _ = pytest.importorskip("transformers"), pytest.importorskip(maker.replace("-", "_"))
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 4}
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=67, initializer_range=0.2, **sizes))
    if maker == "bitsandbytes":
        model.save_pretrained(tmp_path / "dense")
        config = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
        )
        model = type(model).from_pretrained(tmp_path / "dense", quantization_config=config, device_map="cpu")
        model.save_pretrained(tmp_path)
        model.dequantize(torch.float32)
    else:
        compressor = compressed(model, "int4 with zeros")
        model.save_pretrained(tmp_path)
        compressor.update_config(tmp_path)
        compressor.decompress_model(model)
    tokens = torch.arange(9)[None]
    torch.testing.assert_close(
        tilemm.torch.load_quantized(tmp_path)(tokens).logits, model(tokens).logits, rtol=0, atol=1e-4
    )
