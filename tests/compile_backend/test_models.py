"""Models that nobody has changed."""

import copy

import pytest
import torch
from rehearsal import Rehearsed

import tilemm.torch

transformers = pytest.importorskip("transformers")

SMALL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 56, "vocab_size": 67}
DECODER = SMALL | {"num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 0, "use_cache": False}
ARCHITECTURES = {
    "bert": ("ForMaskedLM", SMALL),
    "gemma2": ("ForCausalLM", DECODER),
    "gpt_neox": ("ForCausalLM", SMALL | {"use_cache": False}),
    "phi3": ("ForCausalLM", DECODER),
    "qwen3": ("ForCausalLM", DECODER),
    "t5": ("ForSeq2SeqLM", {"d_model": 32, "d_kv": 8, "d_ff": 56, "num_layers": 1, "num_heads": 4, "vocab_size": 67}),
    "vit": ("ForImageClassification", SMALL | {"image_size": 16, "patch_size": 4, "num_labels": 5}),
}


def loss_and_gradients(call, model, inputs):
    result = call(**inputs)
    return (
        result.loss,
        result.logits,
        torch.autograd.grad(result.loss, list(model.parameters()), materialize_grads=True),
    )


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_small_random_model_in_values_and_gradients(name):
    torch.manual_seed(0)
    task, sizes = ARCHITECTURES[name]
    config = transformers.AutoConfig.for_model(name, decoder_start_token_id=0, **sizes)
    model = getattr(transformers, f"AutoModel{task}").from_config(config).eval()
    tokens = torch.randint(1, 67, (3, 10))
    inputs = {"input_ids": tokens, "labels": tokens.roll(1, 1)}
    if name == "vit":
        inputs = {"pixel_values": torch.randn(3, 3, 16, 16), "labels": torch.tensor([1, 4, 0])}
    compiled = Rehearsed(model, fullgraph=False)
    got, expected = (loss_and_gradients(call, model, inputs) for call in (compiled, model))
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-5)
    assert compiled.reasons == []
    assert all(any(ops for _, _, ops in regions) for regions in compiled.regions.values())


def from_the_hub(name):
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except OSError:
        pytest.skip("the model hub cannot be reached")
    return model.eval(), transformers.AutoTokenizer.from_pretrained(name)


def compile_each_layer(model):
    """The layers are identical, so they share one compile. That of a whole model takes minutes on two cores."""
    torch.compiler.reset()
    layers = next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
    for module in (*layers, model.get_output_embeddings()):
        module.compile(backend=tilemm.torch.backend(device="cpu"))


def counted_calls(monkeypatch):
    calls, direct = [], torch.ops.tilemm.fused_directly
    monkeypatch.setattr(torch.ops.tilemm, "fused_directly", lambda *args: calls.append(1) or direct(*args))
    return calls


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_a_real_model_writes_the_same_tokens(name, monkeypatch):
    model, tokenizer = from_the_hub(name)
    prompt = tokenizer("The lighthouse keeper counted the ships each night, and", return_tensors="pt")
    settings = {"max_new_tokens": 8, "do_sample": False, "use_cache": False, "pad_token_id": tokenizer.eos_token_id}
    expected, calls = model.generate(**prompt, **settings), counted_calls(monkeypatch)
    compile_each_layer(model)
    assert torch.equal(model.generate(**prompt, **settings), expected)
    assert len(calls) >= 8 * 4 * model.config.num_hidden_layers


def test_a_lora_fine_tune_follows_eagers_losses(monkeypatch):
    peft = pytest.importorskip("peft")
    model, tokenizer = from_the_hub("distilbert/distilgpt2")
    tokens = tokenizer("Tiles, shared memory and barriers are our job, and never yours.", return_tensors="pt").input_ids
    torch.manual_seed(0)
    plain = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["c_attn", "c_fc"], fan_in_fan_out=True))
    compiled, calls = copy.deepcopy(plain), counted_calls(monkeypatch)
    compile_each_layer(compiled)

    def losses(model):
        optimiser = torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], lr=0.1)
        for _ in range(4):
            optimiser.zero_grad()
            (loss := model.eval()(tokens, labels=tokens, use_cache=False).loss).backward()
            optimiser.step()
            yield loss.item()

    expected = list(losses(plain))
    assert expected[-1] < expected[0] - 0.1
    assert list(losses(compiled)) == pytest.approx(expected, rel=1e-4)
    assert calls
