"""`torch.compile(backend="tile")`: AOTAutograd traces, and the C++ core does the rest."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx import GraphModule

from torch_tile import _explain
from torch_tile.backend.translate import translate

# Inductor's names, which libraries pass on to any backend.
MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


class CompiledGraph:
    def __init__(self, module: GraphModule, example_inputs: Sequence[Any]) -> None:
        self._executor, self._constants = translate(module, example_inputs)
        # Has AOTAutograd pass one list, which the executor empties. Its wrappers copy only the instance's attributes.
        self._boxed_call = True

    def __call__(self, arguments: list[Any]) -> list[Any]:
        for runs in _explain.listeners:
            runs.append(self._executor)
        arguments += self._constants
        return self._executor.run(arguments)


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
    backend = aot_autograd(
        fw_compiler=CompiledGraph,
        partition_fn=min_cut_rematerialization_partition,
        keep_inference_input_mutations=True,
    )
    return backend(module, example_inputs)
