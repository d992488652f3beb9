"""attn_implementation="tile" against Hugging Face's eager attention."""

import copy
import subprocess
import sys

import pytest
import torch
import transformers
from attention_reference import counting_attention
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

import torch_tile

PROMPTS = ["translate English to German: The house by the river is very old.", "summarize: It rains"]
PRETRAINED = {
    "distilbert/distilgpt2": AutoModelForCausalLM,
    "sentence-transformers/all-MiniLM-L6-v2": AutoModel,  # a BERT
    "google-t5/t5-small": AutoModelForSeq2SeqLM,
    "HuggingFaceTB/SmolLM2-135M-Instruct": AutoModelForCausalLM,  # a Llama
}
SIZES = {"vocab_size": 50, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
DECODER = {**SIZES, "num_key_value_heads": 1, "head_dim": 32, "initializer_range": 0.2, "pad_token_id": 0}
TINY = {
    "llama": DECODER,
    "gemma2": {**DECODER, "sliding_window": 5, "attn_logit_softcapping": 1.0},
    "gpt_oss": {**DECODER, "sliding_window": 5, "num_local_experts": 2, "num_experts_per_tok": 1},
    "gpt2": {**SIZES, "initializer_range": 0.2, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0},
    "bert": SIZES,
    "t5": {**SIZES, "d_kv": 32, "d_ff": 32, "num_layers": 2, "decoder_start_token_id": 0},
}


def tiny(kind, device, implementation):
    torch.manual_seed(0)
    auto = {"bert": AutoModel, "t5": AutoModelForSeq2SeqLM}.get(kind, AutoModelForCausalLM)
    return (
        auto.from_config(AutoConfig.for_model(kind, **TINY[kind]), attn_implementation=implementation).to(device).eval()
    )


def tiny_batch(device, padded=True):
    tokens = torch.randint(3, 50, (2, 20), device=device)
    return {"input_ids": tokens, "attention_mask": (torch.arange(20) >= torch.tensor([[0], [7 * padded]])).to(tokens)}


def outputs(model, batch):
    """Those of the tokens that are not padding."""
    targets = {"decoder_input_ids": batch["input_ids"]} if model.config.is_encoder_decoder else {}
    return model(**batch, **targets)[0][batch["attention_mask"].bool()]


@pytest.mark.parametrize("kind", TINY)
@pytest.mark.parametrize("padded", [False, True])
def test_outputs_and_gradients(real_device, kind, padded):
    batch, results = tiny_batch(real_device, padded), []
    for implementation, passes in [("tile", 6 if kind == "t5" else 2), ("eager", 0)]:
        model = tiny(kind, real_device, implementation)
        with counting_attention() as calls:
            out = outputs(model, batch)
        assert calls == [passes]
        results.append((out, torch.autograd.grad(out.sin().mean(), list(model.parameters()), allow_unused=True)))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
@pytest.mark.parametrize(("cache", "padded"), [("dynamic", False), ("static", False), ("static", True)])
def test_generation_with_each_cache(real_device, kind, cache, padded):
    options = {"max_new_tokens": 5, "do_sample": False, "cache_implementation": cache, "disable_compile": True}
    batch = tiny_batch(real_device, padded)
    assert torch.equal(*(tiny(kind, real_device, name).generate(**batch, **options) for name in ("tile", "eager")))


@pytest.mark.parametrize("name", PRETRAINED)
@torch.no_grad()
def test_pretrained_models(name):
    try:
        tokenizer = AutoTokenizer.from_pretrained(name)
        model = PRETRAINED[name].from_pretrained(name, attn_implementation="eager", dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    side = "left" if PRETRAINED[name] is AutoModelForCausalLM else "right"
    batch = tokenizer(PROMPTS, padding=True, padding_side=side, return_tensors="pt")

    def generate():
        return model.generate(**batch, max_new_tokens=8, do_sample=False).tolist() if model.can_generate() else None

    expected, tokens = outputs(model, batch), generate()
    torch_tile.nn.patch(model)
    with counting_attention() as calls:
        torch.testing.assert_close(outputs(model, batch), expected, rtol=1e-4, atol=1e-3)
    assert calls == [model.config.num_hidden_layers * (3 if model.config.is_encoder_decoder else 1)]
    assert generate() == tokens


@pytest.mark.usefixtures("fresh_dynamo")
def test_a_model_traces_as_one_graph():
    model, batch = tiny("llama", "cpu", "tile"), tiny_batch("cpu")
    compiled = torch.compile(copy.deepcopy(model), backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(**batch).logits, model(**batch).logits)


def test_what_cannot_be_done_is_refused():
    with pytest.raises(NotImplementedError, match="never forms what output_attentions asks for"):
        tiny("llama", "cpu", "tile")(**tiny_batch("cpu"), output_attentions=True)
    config = transformers.BloomConfig(vocab_size=50, hidden_size=16, n_layer=1)
    with pytest.raises(NotImplementedError, match="BloomModel computes its attention itself"):
        torch_tile.nn.patch(AutoModel.from_config(config))
    with pytest.raises(NotImplementedError, match="computes its attention itself"):
        AutoModel.from_config(config, attn_implementation="tile")(**tiny_batch("cpu"))


def test_importing_torch_tile_leaves_transformers_until_it_is_wanted():
    script = """
import sys, torch_tile
assert not {"transformers", "torch._dynamo"} & set(sys.modules)
from transformers import AttentionInterface, AttentionMaskInterface
assert "tile" in AttentionInterface() and "tile" in AttentionMaskInterface()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
