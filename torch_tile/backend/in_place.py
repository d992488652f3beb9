"""Undoes some of the copies that tracing makes of tensors that change."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch._higher_order_ops.auto_functionalize import auto_functionalized_v2_dense
from torch._higher_order_ops.triton_kernel_wrap import triton_kernel_wrapper_mutation
from torch._ops import OpOverload
from torch._prims_common import clone_preserve_strides
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

_CUSTOM = torch.ops.higher_order.auto_functionalized_v2
_TRITON = torch.ops.higher_order.triton_kernel_wrapper_functional


def call_custom_operator(op: OpOverload, copied: tuple[int, ...], /, **kwargs: Any) -> Any:
    return auto_functionalized_v2_dense(op, copied, **kwargs)


def call_triton_kernel(copied: tuple[str, ...], /, *, kwargs: Any, tensors_to_clone: Any, **launch: Any) -> Any:
    arguments = {name: clone_preserve_strides(each) if name in copied else each for name, each in kwargs.items()}
    triton_kernel_wrapper_mutation(kwargs=arguments, **launch)
    return {name: arguments[name] for name in tensors_to_clone}


def _changed(call: Node) -> dict[Any, Any]:
    """The tensors that it changes, by their places in its result."""
    kwargs: Any = call.kwargs
    if call.target is _TRITON:
        return {name: kwargs["kwargs"][name] for name in kwargs["tensors_to_clone"]}
    bases = kwargs["_all_bases"]
    return dict(enumerate(bases, len(call.meta["val"]) - len(bases)))


def _is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return _is_view(node.all_input_nodes[0])
    return isinstance(node.target, OpOverload) and (
        node.target.is_view or node.target is torch.ops.aten._unsafe_view.default
    )


def _readers(node: Node) -> Iterator[Node]:
    """Of its memory, once for each argument that has it."""
    for user in node.users:
        arguments: list[Node] = []
        map_arg((user.args, user.kwargs), arguments.append)
        yield from _readers(user) if _is_view(user) else [user] * arguments.count(node)


def _write_back(tensor: Node) -> Node | None:
    return next(
        (user for user in tensor.users if user.target is torch.ops.aten.copy_.default and user.args[0] is tensor), None
    )


def return_views_of_inputs(module: GraphModule) -> None:
    """A result that views a changed input is traced as a view of its new values. Under dynamic shapes, AOTAutograd
    takes the result's place in the input's storage from that."""
    graph, output = module.graph, module.graph.output_node()
    write_backs = graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    inputs: dict[Any, Any] = {each.args[1]: each.args[0] for each in write_backs}

    def of_input(node: Node) -> Node | None:
        if node in inputs or not _is_view(node) or (base := of_input(node.all_input_nodes[0])) is None:
            return inputs.get(node)
        view = inputs[node] = graph.call_function(node.target, (base, *node.args[1:]), node.kwargs)  # type: ignore[arg-type]
        args, kwargs = map_arg((view.args, view.kwargs), lambda each: each.meta["val"])
        view.meta["val"] = node.target(*args, **kwargs)  # type: ignore[operator]
        return view

    with graph.inserting_before(output):
        output.args = map_arg(output.args, lambda each: of_input(each) or each)


def change_in_place(module: GraphModule, infers: bool) -> None:
    """Spares custom operators and Triton kernels the copy of what they change, unless the old values are needed."""
    calls = [node for node in module.graph.nodes if node.target in (_CUSTOM, _TRITON)]
    position = {node: index for index, node in enumerate(module.graph.nodes)} if calls else {}

    def is_last_reader(call: Node, tensor: Node) -> bool:
        later = [each for each in _readers(tensor) if position[each] >= position[call]]
        return [each for each in later if each is not _write_back(tensor)] == [call]

    def is_spare(tensor: Node) -> bool:
        """Whether only the graph has its memory."""
        return (
            isinstance(tensor.target, OpOverload)
            and tensor.target.namespace == "aten"
            and not (_is_view(tensor) or tensor.target._schema.is_mutable)
        )

    for call in calls:
        if call.target is _CUSTOM and not isinstance(call.args[0], OpOverload):
            continue
        results = {user.args[1]: user for user in call.users if user.target is operator.getitem}
        copied = []
        for index, (place, tensor) in enumerate(_changed(call).items()):
            write_back = _write_back(tensor) if tensor is not None and tensor.op == "placeholder" else None
            # In training, the new values may be saved for the gradients, and the input changed again.
            is_final = infers and write_back is not None and write_back.args[1] is results.get(place)
            if tensor is None or not (is_final or is_spare(tensor)) or not is_last_reader(call, tensor):
                copied.append(place if call.target is _TRITON else index)
            elif write_back is not None:
                write_back.replace_all_uses_with(tensor)
                module.graph.erase_node(write_back)
        if call.target is _TRITON:
            call.target, call.args = call_triton_kernel, (tuple(copied),)
        else:
            call.target, call.args = call_custom_operator, (call.args[0], tuple(copied))
