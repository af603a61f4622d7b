"""Quantised torch models, from dense ones and from checkpoints."""

import copy
import io
import json

import numpy as np
import pytest
import torch
from layouts import awq_tensors, gptq_tensors, random_integers
from safetensors.torch import load_file, save_file

import tilemm as tm
import tilemm.torch

transformers = pytest.importorskip("transformers")

SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "vocab_size": 67, "pad_token_id": 0}
DECODER = SIZES | {"intermediate_size": 64, "num_key_value_heads": 4, "head_dim": 8}
EXPERTS = DECODER | {"num_local_experts": 3, "num_experts_per_tok": 2}
MODELS = {"llama": DECODER | {"tie_word_embeddings": True}, "gpt2": SIZES, "mixtral": EXPERTS, "gpt_oss": EXPERTS}
TOKENS = torch.tensor([[5, 9, 1, 33, 20, 66]])


def dense_model(name="llama"):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, initializer_range=0.2, **MODELS[name])
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def quantized_weights(model):
    return {name: module for name, module in model.named_modules() if isinstance(module, tm.Quantized)}


def with_dense_twin(name="llama", format="int4", **options):
    twin = dense_model(name)
    model = tilemm.torch.quantize(copy.deepcopy(twin), format, **options)
    for name, weight in quantized_weights(model).items():
        twin.get_parameter(name).data = weight.dequantize()
    return model, twin


def assert_same_logits(model, other, tolerance=1e-4):
    with torch.no_grad():
        torch.testing.assert_close(model(TOKENS).logits, other(TOKENS).logits, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(("name", "count"), [("llama", 7), ("gpt2", 4), ("mixtral", 6), ("gpt_oss", 6)])
def test_it_generates_saves_and_loads(name, count, tmp_path):
    model, twin = with_dense_twin(name, group=16, zero_point=True)
    assert len(quantized_weights(model)) == count
    assert_same_logits(model, twin)
    model.generation_config.max_new_tokens = 3
    model.save_pretrained(tmp_path, max_shard_size="8kB")
    loaded = tilemm.torch.load_quantized(tmp_path)
    assert type(loaded) is type(model) and not loaded.training
    assert_same_logits(loaded, model, 0)
    assert torch.equal(loaded.generate(TOKENS), twin.generate(TOKENS, max_new_tokens=3))
    is_tied = loaded.get_output_embeddings().weight is loaded.get_input_embeddings().weight
    assert is_tied == twin.config.tie_word_embeddings


def test_state_dicts_pickles_and_copies():
    model, file = with_dense_twin(format="nvfp4")[0], io.BytesIO()
    torch.save(model, file)
    others = [torch.load(io.BytesIO(file.getvalue()), weights_only=False), copy.deepcopy(model)]
    for format in ("int8", "nvfp4"):
        others.append(
            tilemm.torch.quantize(dense_model().apply(lambda m: getattr(m, "reset_parameters", int)()), format)
        )
        others[-1].load_state_dict(model.state_dict())
    for other in others:
        assert_same_logits(other, model, 0)
    with pytest.raises(RuntimeError, match=r"up_proj\.weight\.scales is missing"):
        model.load_state_dict({key: x for key, x in model.state_dict().items() if "up_proj.weight.scales" not in key})


def test_a_change_of_type_or_device_keeps_the_values():
    model, twin = with_dense_twin(format="nf4")
    weight = model.model.layers[0].mlp.up_proj.weight
    before = weight.dequantize()
    assert model.bfloat16()(TOKENS).logits.dtype == weight.dtype == torch.bfloat16
    assert torch.equal(weight.dequantize(), before)
    assert_same_logits(model, twin.bfloat16(), 0.1)
    assert (
        model.to("meta").model.layers[0].mlp(torch.ones(2, 32, device="meta")).is_meta and weight.device.type == "meta"
    )


@pytest.mark.gpu
def test_it_moves_to_a_gpu_and_back():
    model, twin = with_dense_twin()
    logits = torch.compile(model.cuda(), backend="tilemm")(TOKENS.cuda()).logits
    torch.testing.assert_close(logits.cpu(), twin(TOKENS).logits, rtol=1e-3, atol=1e-3)
    assert_same_logits(model.cpu(), twin)


def test_it_compiles_with_the_backend_in_one_graph():
    model, twin = with_dense_twin()
    torch.compiler.reset()
    model.model.layers[0].mlp.compile(backend=tilemm.torch.backend(device="cpu"), fullgraph=True)
    assert_same_logits(model, twin)


def test_gpt2s_layers_compile_and_export():
    model, twin = (one.transformer.h[0].mlp for one in with_dense_twin("gpt2"))
    x = torch.randn(3, 32)
    for run in (torch.compile(model, backend="eager", fullgraph=True), torch.export.export(model, (x,)).module()):
        torch.testing.assert_close(run(x), twin(x))


def test_lora_on_top_follows_the_dense_models_losses():
    peft = pytest.importorskip("peft")

    def tuned(model):
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear"))
        optimiser, losses = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1), []
        for _ in range(3):
            optimiser.zero_grad()
            losses.append(model(TOKENS, labels=TOKENS).loss)
            losses[-1].backward()
            optimiser.step()
        return model, torch.stack(losses)

    (model, losses), (_, expected) = map(tuned, with_dense_twin(format="nf4"))
    torch.testing.assert_close(losses, expected, rtol=1e-4, atol=0)
    assert losses[-1] < losses[0] - 0.1
    with pytest.raises(tm.DTypeError, match="cannot be merged"):
        model.merge_and_unload()


def test_skip_hooks_and_errors():
    model, calls = dense_model(), []
    layer = model.model.layers[0]
    layer.mlp.up_proj.register_forward_hook(lambda *_: calls.append(1))
    layer.mlp.down_proj.weight.data[0, 0] = torch.nan
    for options, words in (({}, r"down_proj\.weight holds NaN"), ({"skip": ["down"]}, "no such module")):
        with pytest.raises(tm.Error, match=words):
            tilemm.torch.quantize(model, "int4", **options)
    assert not quantized_weights(model) and not hasattr(model.config, "quantization_config")
    tilemm.torch.quantize(model, "int4", skip=["self_attn", "mlp.down_proj"])(TOKENS)
    assert len(quantized_weights(model)) == 2 and calls == [1]


# ---- Other makers' checkpoints


def rewritten(folder, name, layer_tensors, config):
    """A checkpoint with other tensors for each projection. It gives the dense model that they mean."""
    dense_model(name).save_pretrained(folder)
    state, tensors = load_file(folder / "model.safetensors"), {}
    for seed, (key, tensor) in enumerate(state.items()):
        if found := layer_tensors(key, tensor, seed):
            state[key] = torch.tensor(found[1].astype(np.float32)).contiguous()
        tensors |= {key: torch.tensor(x) for key, x in found[0].items()} if found else {key: tensor}
    save_file(state, folder / "model.safetensors")
    twin = transformers.AutoModelForCausalLM.from_pretrained(folder)
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "model.safetensors")
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | {"quantization_config": config}))
    return twin


def integer_layer(method):
    def layer_tensors(key, tensor, seed):
        if key.endswith(("_proj.weight", "w1.weight", "w2.weight", "w3.weight")):
            groups = np.arange(tensor.shape[1]) // 16
            groups = np.random.default_rng(0).permutation(groups) if method == "gptq" else groups
            *integers, meant = random_integers(len(tensor), groups, groups.max() + 1, seed=seed)
            tensors = gptq_tensors(*integers, groups) if method == "gptq" else awq_tensors(*integers)
            tensors["bias"] = np.zeros(len(tensor), np.float16)  # as old tools wrote for none
            return {key.removesuffix("weight") + name: x for name, x in tensors.items()}, meant

    return layer_tensors


def mxfp4_experts(key, tensor, seed):
    if key.endswith(("gate_up_proj", "down_proj")):
        w = tm.quantize(tensor.mT.numpy(), "mxfp4")
        parts = w.to_checkpoint()[0]
        blocks = parts["codes"].reshape(*parts["scales"].shape, 16)
        return {f"{key}_blocks": blocks, f"{key}_scales": parts["scales"]}, w.mT.dequantize()


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 16, "desc_act": True, "sym": False}


@pytest.mark.parametrize(
    ("name", "layer_tensors", "config"),
    [
        ("llama", integer_layer("awq"), {"quant_method": "awq", "group_size": 16}),
        ("mixtral", integer_layer("gptq"), GPTQ),
        ("gpt_oss", mxfp4_experts, {"quant_method": "mxfp4"}),
    ],
    ids=["awq", "gptq experts", "mxfp4"],
)
def test_a_checkpoint_loads_with_no_dense_weight_and_saves_again(name, layer_tensors, config, tmp_path, monkeypatch):
    twin = rewritten(tmp_path, name, layer_tensors, config)
    fill, replaced = tilemm.quant.torch.models.Slot.fill, []
    monkeypatch.setattr(tilemm.quant.torch.models.Slot, "fill", lambda s, w: replaced.append(s.parameter) or fill(s, w))
    model = tilemm.torch.load_quantized(str(tmp_path))
    assert replaced and all(parameter.is_meta for parameter in replaced)
    assert_same_logits(model, twin)
    model.save_pretrained(tmp_path)
    assert_same_logits(tilemm.torch.load_quantized(tmp_path), model, 0)


LAYER = "model.layers.0.mlp.up_proj"


@pytest.fixture(scope="module")
def gptq_files(tmp_path_factory):
    rewritten(folder := tmp_path_factory.mktemp("gptq"), "llama", integer_layer("gptq"), GPTQ)
    return load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize(
    ("tensors", "settings", "words"),
    [
        ({f"{LAYER}.qzeros": None}, {}, f"{LAYER}.qzeros is missing"),
        ({f"{LAYER}.qweight": None}, {}, f"{LAYER}.qweight is missing"),
        ({"model.norm.weight": None}, {}, "model.norm.weight is missing"),
        ({f"{LAYER}.bias": torch.ones(64)}, {}, f"no place for {LAYER}.bias"),
        ({f"{LAYER}.pre_quant_scale": torch.ones(32)}, {}, f"no place for {LAYER}.pre_quant_scale"),
        ({"lm_head.weight": torch.ones(67, 32).to(torch.float8_e4m3fn)}, {}, "lm_head.qweight is missing"),
        ({}, {"intermediate_size": 48}, r"gate_proj.weight has shape \(48, 32\), but .*qweight.* gives \(64, 32\)"),
        ({}, {"quantization_config": GPTQ | {"bits": 2}}, "q_proj.qweight.*bits=2"),
        ({}, {"quantization_config": None}, "no quantised checkpoint"),
        ({}, {"model_type": "new"}, "model_type 'new'"),
        ({}, {"model_type": ["llama"], "text_config": "none"}, r"model_type \['llama'\]"),
    ],
)
def test_a_folder_that_does_not_fit_is_refused_by_name(gptq_files, tensors, settings, words, tmp_path):
    save_file({key: x for key, x in (gptq_files[0] | tensors).items() if x is not None}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(gptq_files[1] | settings))
    with pytest.raises(tm.Error, match=words):
        tilemm.torch.load_quantized(tmp_path)


def test_files_as_older_tools_and_broken_downloads_leave_them(gptq_files, tmp_path):
    with pytest.raises(tm.OptionError, match=r"config\.json does not exist"):
        tilemm.torch.load_quantized(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(gptq_files[1] | {"quantization_config": None}), "utf-8-sig")
    (tmp_path / "quantize_config.json").write_text('{"bits": 4, "group_size": 16}')
    save_file(gptq_files[0], file := tmp_path / "gptq_model-4bit-16g.safetensors")
    model = tilemm.torch.load_quantized(tmp_path, dtype=torch.bfloat16)
    file.write_bytes(file.read_bytes()[:-100])
    assert model(TOKENS).logits.dtype == torch.bfloat16
    with pytest.raises(tm.OptionError, match=r"16g\.safetensors cannot be read"):
        tilemm.torch.load_quantized(tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": ["model-1.safetensors"]}')
    with pytest.raises(tm.OptionError, match="has no weight_map"):
        tilemm.torch.load_quantized(tmp_path)
