"""Pretrained models under the backend, against eager.

Each stack keeps only its first layer, which saves minutes of tracing, unless TILE_TEST_WHOLE_MODELS is set.
"""

import copy
import os

import pytest
import torch
import transformers

from torch_tile._explain import record

pytestmark = pytest.mark.usefixtures("fresh_dynamo")

WHOLE = bool(os.environ.get("TILE_TEST_WHOLE_MODELS"))
GPT2 = ("GPT2LMHeadModel", "distilbert/distilgpt2", {"n_layer": 1})
BERT = ("BertModel", "sentence-transformers/all-MiniLM-L6-v2", {"num_hidden_layers": 1})
T5 = ("T5ForConditionalGeneration", "google-t5/t5-small", {"num_layers": 1, "num_decoder_layers": 1})
VIT = ("ViTForImageClassification", "google/vit-base-patch16-224", {"num_hidden_layers": 1})
RESNET = ("ResNetForImageClassification", "microsoft/resnet-50", {"depths": [1, 1, 1, 1]})
WHISPER = ("WhisperForConditionalGeneration", "openai/whisper-tiny", {"encoder_layers": 1, "decoder_layers": 1})
SENTENCES = ["translate English to German: The house by the river is very old.", "summarize: It rains"]


def load(kind, name, shortened, device, **settings):
    try:
        model = getattr(transformers, kind).from_pretrained(name, **({} if WHOLE else shortened), **settings)
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")
    return model.to(device, torch.float32).eval()


def text(name, device, side="right"):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return dict(tokenizer(SENTENCES, padding=True, padding_side=side, return_tensors="pt").to(device))


def assert_matches(ours, eager):
    assert (ours - eager).norm() <= 1e-5 * eager.norm()


def calls(report, op):
    return sum(kernel.calls for kernel in report.kernels if any(op in each for each in kernel.ops))


@pytest.fixture(autouse=True)
def exact_convolutions():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.mark.parametrize("case", [BERT, VIT, RESNET], ids=["bert", "vit", "resnet"])
@torch.no_grad()
def test_encoders(real_device, case):
    model = load(*case, real_device)
    batch = text(case[1], real_device) if case is BERT else {"pixel_values": torch.rand(1, 3, 224, 224).to(real_device)}
    report = record(lambda: torch.compile(model, backend="tile", fullgraph=True)(**batch))
    assert_matches(report.result[0], model(**batch)[0])
    assert calls(report, "batch_norm" if case is RESNET else "attention") > 0
    convolves = case is RESNET or (case is VIT and real_device.type == "cuda")
    assert set(report.fallbacks) == ({"aten.convolution.default"} if convolves else set()), report


@pytest.mark.parametrize(
    ("case", "cache"),
    [(GPT2, "dynamic"), (GPT2, "static"), (T5, "static"), (WHISPER, "static")],
    ids=["gpt2-growing", "gpt2", "t5", "whisper"],
)
@torch.no_grad()
def test_generation(real_device, case, cache):
    model = load(*case, real_device)
    if case is WHISPER:
        batch = {"input_features": torch.randn(1, 80, 3000).to(real_device), "language": "en"}
    else:
        batch = text(case[1], real_device, "left" if case is GPT2 else "right")
    options = {"cache_implementation": cache, "disable_compile": True, "return_dict_in_generate": True}

    def generate():
        return model.generate(**batch, **options, min_new_tokens=6, max_new_tokens=6, output_logits=True)

    expected = generate()
    model.compile(backend="tile")
    if model.config.is_encoder_decoder:
        model.get_encoder().compile(backend="tile")
    report = record(generate)
    assert torch.equal(report.result.sequences, expected.sequences)
    assert_matches(torch.stack(report.result.logits), torch.stack(expected.logits))
    assert calls(report, "mm") >= 6 * 5
    convolves = case is WHISPER and real_device.type == "cuda"
    assert set(report.fallbacks) == ({"aten.convolution.default"} if convolves else set()), report


def test_training_follows_eagers_loss(real_device):
    eager = load(*GPT2, real_device, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0).train()
    eager.loss_type = "ForCausalLM"
    eager.transformer.wte.weight.requires_grad_(WHOLE)
    batch = text(GPT2[1], real_device)
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)

    def train(model):
        optimizer, losses = torch.optim.AdamW(model.parameters(), 2e-4), []
        for _ in range(6):
            loss = model(**batch, labels=labels, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        return losses

    report = record(lambda: train(torch.compile(copy.deepcopy(eager), backend="tile", fullgraph=True)))
    expected = train(eager)
    assert report.result == pytest.approx(expected, rel=1e-3)
    assert expected[-1] < 0.8 * expected[0]
    assert (report.graphs, report.fallbacks) == (12, {})
