"""`torch.compile(backend="tile")`: AOTAutograd traces, and the C++ core does the rest."""

import functools
import pickle
import tempfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.schemas import SerializableAOTDispatchCompiler
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor.output_code import OutputCode
from torch.fx import GraphModule

from torch_tile import _explain
from torch_tile._executor import Executor, InternalError
from torch_tile.backend.attention import retarget_attention
from torch_tile.backend.caching import trace_cache
from torch_tile.backend.decompositions import decompositions
from torch_tile.backend.translate import translate
from torch_tile.backend.vocabulary import pad_vocabularies

# Inductor's names, which libraries pass on to any backend.
MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


class CompiledGraph(OutputCode):
    def __init__(self, module: GraphModule, example_inputs: Sequence[Any], mode: str) -> None:
        self._graph = translate(module, example_inputs)
        self._mode = mode
        self._executor: Executor | None = None
        # Has AOTAutograd pass one list, which the executor empties. Its wrappers copy only the instance's attributes.
        self._boxed_call = True

    def __call__(self, arguments: Any) -> list[Any]:
        try:
            if self._executor is None:
                self._executor = self._graph.build(replays=not self._mode.endswith("no-cudagraphs"))
            for runs in _explain.listeners:
                runs.append(self._executor)
            arguments += self._graph.constants
            return self._executor.run(arguments)
        except InternalError as error:
            raise InternalError(f"{error}\nThis is a fault in torch_tile. {self._save_reproducer()}") from None

    def _save_reproducer(self) -> str:
        with tempfile.NamedTemporaryFile(prefix="torch_tile_graph_", suffix=".pickle", delete=False) as file:
            pickle.dump(self._graph.outline(), file)
        return f"To reproduce it: python -m torch_tile.backend {file.name}"

    # What AOTAutograd's cache asks for.

    def prepare_for_serialization(self) -> None:
        self._executor = None

    def post_compile(self, *_: Any) -> None:
        pass

    def set_triton_bundle(self, triton_bundle: Any) -> None:
        pass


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
    retarget_attention(module)
    compiler = functools.partial(CompiledGraph, mode=mode)
    backend = aot_autograd(
        fw_compiler=SerializableAOTDispatchCompiler(CompiledGraph, compiler),
        bw_compiler=SerializableAOTDispatchCompiler(CompiledGraph, compiler),
        partition_fn=min_cut_rematerialization_partition,
        decompositions=decompositions(),
        keep_inference_input_mutations=True,
    )
    with trace_cache(module, mode):
        return backend(module, example_inputs)
