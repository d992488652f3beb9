"""One graph, as AOTAutograd calls and caches it."""

import pickle
import tempfile
from collections.abc import Sequence
from typing import Any

import torch
from torch._functorch._aot_autograd.schemas import OutputType, PlainTensorMeta
from torch._inductor.output_code import OutputCode
from torch.fx import GraphModule
from tqdm import tqdm

from torch_tile import _explain
from torch_tile._executor import Executor, InternalError
from torch_tile.backend.flex import lower_flex_attention
from torch_tile.backend.in_place import change_in_place, return_views_of_inputs
from torch_tile.backend.translate import translate

# The graphs that were traced or loaded since this was last emptied. Dynamo compiles on one thread at a time.
arrivals: list["CompiledGraph"] = []


class CompiledGraph(OutputCode):
    def __init__(self, module: GraphModule, example_inputs: Sequence[Any], mode: str, infers: bool = False) -> None:
        lower_flex_attention(module)
        if infers:
            return_views_of_inputs(module)
        change_in_place(module, infers)
        self._graph = translate(module, example_inputs, lambda branch: _Branch(branch, mode))
        self._mode = mode
        self._executor: Executor | None = None
        # Has AOTAutograd pass one list, which the executor empties. Its wrappers copy only the instance's attributes.
        self._boxed_call = True
        self._bare_inputs = len(example_inputs) if infers and _wrappers_are_idle() else None
        arrivals.append(self)

    def __call__(self, arguments: Any) -> list[Any]:
        try:
            if self._executor is None:
                self._executor = self._build()
            for runs in _explain.listeners:
                runs.append(self._executor)
            arguments += self._graph.constants
            return self._executor.run(arguments)
        except InternalError as error:
            raise InternalError(f"{error}\nThis is a fault in torch_tile. {self._save_reproducer()}") from None

    def _build(self) -> Executor:
        is_tuned = self._mode.startswith("max-autotune")
        executor = self._graph.build(replays=not self._mode.endswith("no-cudagraphs"), is_tuned=is_tuned)
        may_measure = is_tuned and not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
        if may_measure and (measurements := executor.measurements()):
            for measure in tqdm(measurements, desc="Tuning products", leave=False):
                measure()
        return executor

    def call(self, *arguments: Any) -> list[Any]:
        return self(list(arguments))

    def needs_no_wrappers(self, inputs: Sequence[Any]) -> bool:
        """Whether Dynamo may call it with these directly, which saves a third of a small function's time."""
        return self._bare_inputs == len(inputs) and not any(isinstance(each, list) for each in inputs)

    def _save_reproducer(self) -> str:
        with tempfile.NamedTemporaryFile(prefix="torch_tile_graph_", suffix=".pickle", delete=False) as file:
            pickle.dump(self._graph.outline(), file)
        return f"To reproduce it: python -m torch_tile.backend {file.name}"

    # What AOTAutograd's cache asks for.

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_executor": None}

    def prepare_for_serialization(self) -> None:
        pass

    def post_compile(self, *_: Any) -> None:
        arrivals.append(self)

    def set_triton_bundle(self, triton_bundle: Any) -> None:
        pass


class _Branch:
    """A graph that an operator such as `cond` calls."""

    def __init__(self, module: GraphModule, mode: str) -> None:
        self._graph = CompiledGraph(module, [], mode)
        self._gives_tuple = isinstance(module.graph.output_node().args[0], list | tuple)

    def __call__(self, *arguments: Any) -> Any:
        results = self._graph.call(*arguments)
        return tuple(results) if self._gives_tuple else results[0]


def _wrappers_are_idle() -> bool:
    """Whether AOTAutograd only hands on the inputs and results of the graph that it is tracing."""
    facts = torch._guards.TracingContext.get().fw_metadata
    return (
        facts is not None
        and not any(each.mutates_data or each.mutates_metadata for each in facts.input_info)
        and all(each.output_type is OutputType.non_alias for each in facts.output_info)
        and all(type(each) is PlainTensorMeta for each in facts.subclass_inp_meta + facts.subclass_fw_graph_out_meta)
        and not (facts.tokens or facts.dynamic_outputs or facts.is_rng_op_functionalized)
        and facts.grad_enabled_mutation is None
        and not torch._C._is_any_autocast_enabled()
    )
