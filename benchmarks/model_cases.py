"""The models that benchmarks/models.py times, with random weights and inputs that follow the seed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from transformers import (
    BertConfig,
    BertModel,
    GPT2Config,
    GPT2LMHeadModel,
    LlamaConfig,
    LlamaForCausalLM,
    MixtralConfig,
    MixtralForCausalLM,
    ResNetConfig,
    ResNetForImageClassification,
    StaticCache,
    ViTConfig,
    ViTModel,
)

Tensor = torch.Tensor
Forward = Callable[..., Any]

CACHE_LENGTH = 1024
CACHED_TOKENS = 512


@dataclass(frozen=True)
class Setting:
    device: str
    dtype: torch.dtype
    layers: int | None = None  # in place of the model's own count
    exact: bool = False  # the same weights and inputs, computed in float32

    def model(self, build: Callable[[], Any], dtype: torch.dtype | None = None) -> Any:
        torch.manual_seed(0)
        torch.set_default_dtype(dtype or self.dtype)
        with torch.device(self.device):
            model = build()
        torch.set_default_dtype(torch.float32)
        return self.rounded(model, dtype).eval()

    def rounded(self, values: Any, dtype: torch.dtype | None = None) -> Any:
        values = values.to(dtype or self.dtype)
        return values.float() if self.exact else values

    def tokens(self, *shape: int) -> Tensor:
        return torch.randint(30000, shape, device=self.device)

    def images(self, batch: int) -> Any:
        return self.rounded(torch.randn(batch, 3, 224, 224, device=self.device))


@dataclass(frozen=True)
class Case:
    forward: Forward  # what is compiled
    step: Callable[[Forward], Tensor]  # calls it, and gives what is checked
    rewind: Callable[[], object] = lambda: None  # undoes what steps change
    trains: bool = False


def tiny(setting: Setting) -> Case:
    x = setting.rounded(torch.arange(8, device=setting.device))
    return Case(lambda a, b: (a * b + 1).relu(), lambda forward: forward(x, x))


def bert(setting: Setting, batch: int, length: int) -> Case:
    model = setting.model(lambda: BertModel(BertConfig(num_hidden_layers=setting.layers or 12)))
    tokens = setting.tokens(batch, length)
    return Case(model, lambda forward: forward(tokens).last_hidden_state)


def vit(setting: Setting) -> Case:
    model = setting.model(lambda: ViTModel(ViTConfig(num_hidden_layers=setting.layers or 12)))
    images = setting.images(32)
    return Case(model, lambda forward: forward(images).last_hidden_state)


def resnet(setting: Setting) -> Case:
    config = ResNetConfig(depths=[setting.layers or depth for depth in (3, 4, 6, 3)], num_labels=1000)
    model = setting.model(lambda: ResNetForImageClassification(config)).to(memory_format=torch.channels_last)
    images = setting.images(32).contiguous(memory_format=torch.channels_last)
    return Case(model, lambda forward: forward(images).logits)


def gpt2(setting: Setting) -> Any:
    return GPT2LMHeadModel(GPT2Config(n_layer=setting.layers or 12, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0))


def llama(setting: Setting) -> Any:
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
    layers = setting.layers or 16
    return LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=layers, vocab_size=128256, tie_word_embeddings=True))


def mixtral(setting: Setting, experts: str) -> Any:
    sizes = {"hidden_size": 1024, "intermediate_size": 3584, "num_attention_heads": 16, "num_key_value_heads": 4}
    layers = setting.layers or 8
    return MixtralForCausalLM(MixtralConfig(**sizes, num_hidden_layers=layers, experts_implementation=experts))


def prefill(setting: Setting, build: Callable[[], Any], length: int) -> Case:
    model = setting.model(build)
    tokens = setting.tokens(1, length)
    return Case(model, lambda forward: forward(tokens, use_cache=False).logits)


def decode(setting: Setting, build: Callable[[], Any]) -> Case:
    model = setting.model(build)
    cache = StaticCache(model.config, CACHE_LENGTH)
    with torch.no_grad():
        for chunk in setting.tokens(1, CACHED_TOKENS).split(64, 1):
            model(chunk, past_key_values=cache, logits_to_keep=1)
    token = setting.tokens(1, 1)
    return Case(
        model,
        lambda forward: forward(token, past_key_values=cache).logits,
        lambda: [layer.cumulative_length.fill_(CACHED_TOKENS) for layer in cache.layers],
    )


def training(setting: Setting) -> Case:
    """Forward and backward, with float32 weights under autocast."""
    model = setting.model(lambda: gpt2(setting), torch.float32).train()
    model.loss_type = "ForCausalLM"
    tokens = setting.tokens(8, 1024)
    casts = setting.dtype != torch.float32 and not setting.exact

    def step(forward: Forward) -> Any:
        model.zero_grad()
        with torch.autocast(setting.device, setting.dtype, enabled=casts):
            loss = forward(tokens)
        loss.backward()
        return model.transformer.wte.weight.grad

    return Case(lambda tokens: model(tokens, labels=tokens, use_cache=False).loss, step, model.zero_grad, True)


# The slowest to compile come first.
CASES: dict[str, Callable[[Setting], Case]] = {
    "gpt2-train": training,
    "llama-prefill": lambda s: prefill(s, lambda: llama(s), 2048),
    "llama-decode": lambda s: decode(s, lambda: llama(s)),
    "moe-prefill": lambda s: prefill(s, lambda: mixtral(s, "grouped_mm"), 2048),
    "moe-decode": lambda s: decode(s, lambda: mixtral(s, "batched_mm")),
    "bert-1x128": lambda s: bert(s, 1, 128),
    "bert-32x512": lambda s: bert(s, 32, 512),
    "gpt2-1x256": lambda s: prefill(s, lambda: gpt2(s), 256),
    "vit": vit,
    "resnet": resnet,
    "tiny": tiny,
}
NOT_TRANSFORMERS = ("resnet", "tiny")
