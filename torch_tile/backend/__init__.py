"""`torch.compile(backend="tile")`: AOTAutograd traces, and the C++ core does the rest."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.schemas import SerializableAOTDispatchCompiler
from torch.fx import GraphModule

from torch_tile.backend.attention import retarget_attention
from torch_tile.backend.caching import trace_cache
from torch_tile.backend.compiled import CompiledGraph, arrivals
from torch_tile.backend.decompositions import decompositions
from torch_tile.backend.losses import retarget_losses
from torch_tile.backend.partition import partition
from torch_tile.backend.vocabulary import pad_vocabularies
from torch_tile.backend.written_attention import find_written_attention

# Inductor's names, which libraries pass on to any backend.
MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


def _takes_other_derivatives(module: GraphModule) -> bool:
    """Our operators have only the first, in reverse mode."""
    return any(node.target in (torch._C._enter_dual_level, torch.autograd.grad) for node in module.graph.nodes)


def compile_graph(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str = "default",
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """The entry point that Dynamo calls with each graph."""
    if mode not in MODES:
        raise ValueError(f"backend 'tile' has no mode {mode!r}. Choose one of {', '.join(MODES)}.")
    if options:
        raise ValueError(f"backend 'tile' takes no options, but got {', '.join(options)}. Leave them out.")
    pad_vocabularies(module)
    if not _takes_other_derivatives(module):
        retarget_losses(module)
        find_written_attention(module)
    retarget_attention(module)

    def compiler(infers: bool) -> Any:
        return SerializableAOTDispatchCompiler(
            CompiledGraph, functools.partial(CompiledGraph, mode=mode, infers=infers)
        )

    backend = aot_autograd(
        fw_compiler=compiler(False),
        bw_compiler=compiler(False),
        inference_compiler=compiler(True),
        partition_fn=partition,
        decompositions=decompositions(),
        keep_inference_input_mutations=True,
    )
    arrivals.clear()
    try:
        with trace_cache(module, mode):
            wrapped = backend(module, example_inputs)
        return arrivals[-1].call if arrivals and arrivals[-1].needs_no_wrappers(example_inputs) else wrapped
    finally:
        arrivals.clear()
