"""The products that the GEMM is timed on."""

import random

import torch
from timing import Shape

# The (outputs, inputs) of linear layers.
LAYERS = {
    "BERT-base, GPT-2": [(2304, 768), (768, 768), (3072, 768), (768, 3072), (50304, 768)],
    "BERT-large, ViT-L": [(3072, 1024), (1024, 1024), (4096, 1024), (1024, 4096)],
    "Whisper-large": [(1280, 1280), (5120, 1280), (1280, 5120)],
    "Llama 3.2 1B": [(3072, 2048), (2048, 2048), (16384, 2048), (2048, 8192), (128256, 2048)],
    "Qwen2.5 7B": [(4608, 3584), (18944, 3584), (3584, 18944)],
    "Llama 2 7B": [(12288, 4096), (11008, 4096), (4096, 11008)],
    "Llama 3 8B": [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)],
    "Llama 3 70B": [(10240, 8192), (8192, 8192)],
}
WEIGHTS = [weight for weights in LAYERS.values() for weight in weights]
TOKENS = [1, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384]
MOST_FLOPS = 2.5e12

SQUARES = [Shape(4096, 4096, 4096), Shape(8192, 8192, 8192)]
UNALIGNED = [Shape(8192, 50257, 768), Shape(4095, 4097, 4093)]
# The last takes the largest kernel that splits K, which is the slowest to compile.
FIRST_CALLS = [SQUARES[0], Shape(16, 4096, 4096), Shape(1024, 768, 50304)]
OTHERS = [
    Shape(1024, 1024, 1024),
    Shape(2048, 2048, 2048),
    Shape(128, 128, 65536),
    *(Shape(size, size, size, dtype=torch.float32) for size in (512, 1024, 2048, 4096, 8192)),
    Shape(128, 3072, 768, dtype=torch.float32),
    Shape(1, 4096, 4096, dtype=torch.float32),
    Shape(4096, 4096, 4096, dtype=torch.float64),
]


def layer_product(tokens: int, weight: tuple[int, int], layout: str, dtype: torch.dtype) -> Shape:
    """The forward product is "nt", the input's gradient "nn" and the weight's "tn"."""
    outputs, inputs = weight
    if layout == "nn":
        return Shape(tokens, inputs, outputs, layout, dtype)
    if layout == "tn":
        return Shape(outputs, inputs, tokens, layout, dtype)
    return Shape(tokens, outputs, inputs, layout, dtype)


def model_shapes() -> list[Shape]:
    """Every weight at four token counts, so that each count meets many weights and every layout."""
    layouts = ["nt", "nn", "nt", "tt", "nt", "nn", "tn"]
    shapes = []
    for i in range(4 * len(WEIGHTS)):
        dtype = torch.float16 if i % 5 == 4 else torch.bfloat16
        tokens = TOKENS[3 * i % len(TOKENS)]
        shapes.append(layer_product(tokens, WEIGHTS[i // 4], layouts[i % len(layouts)], dtype))
    return [shape for shape in shapes if shape.flops <= MOST_FLOPS]


def drawn_shapes(seed: int, count: int) -> list[Shape]:
    """Aligned shapes that nothing was tuned on."""
    draw = random.Random(seed)

    def size(smallest: int, largest: int, step: int) -> int:
        return int(smallest * (largest / smallest) ** draw.random()) // step * step

    shapes: list[Shape] = []
    while len(shapes) < count:
        layout = draw.choice(["nt", "nn", "tn", "tt"])
        shape = Shape(size(8, 16384, 8), size(512, 32768, 64), size(512, 16384, 64), layout)
        if shape.flops <= MOST_FLOPS:
            shapes.append(shape)
    return shapes
