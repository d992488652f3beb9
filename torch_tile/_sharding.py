"""How the operators work on the shards of DTensors. Importing this registers the rules."""

from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch._ops import OpOverload
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec
from torch.distributed.tensor._op_schema import RuntimeSchemaInfo
from torch.distributed.tensor.experimental._register_sharding import register_sharding

tile = torch.ops.tile
_UNREDUCED, _MEAN = 0, 1

# The placements of the results, and those of the operands by name. What is left out is replicated.
Ways = Iterator[tuple[list[Placement], dict[str, Placement]]]
Rule = Callable[[Any], Ways]


def _rule_of(*ops: OpOverload) -> Callable[[Rule], None]:
    def register(op: OpOverload, rule: Rule) -> None:
        defaults = {each.name: each.default_value for each in op._schema.arguments}

        def shardings(*args: Any, **kwargs: Any) -> list[Any]:
            given = {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}
            operands = {name: each for name, each in given.items() if isinstance(each, DTensorSpec)}
            stand_ins = {name: _stand_in(each) for name, each in operands.items()}
            results = op(**{**given, **stand_ins})
            results = [results] if isinstance(results, torch.Tensor) else results
            return [
                (
                    [_placed(each, outputs[i] if i < len(outputs) else Replicate()) for i, each in enumerate(results)],
                    [inputs.get(name, Replicate()) for name in operands],
                )
                for outputs, inputs in [([], {}), *rule(SimpleNamespace(**given))]
            ]

        register_sharding(op)(shardings)
        # Choices are cached by the arguments from this one on. By default those are only the integers.
        DTensor._op_dispatcher.sharding_propagator.op_to_schema_info[op] = RuntimeSchemaInfo(1, needs_pytree=True)

    def register_all(rule: Rule) -> None:
        for op in ops:
            register(op, rule)

    return register_all


def _stand_in(spec: Any) -> torch.Tensor:
    return torch.empty(spec.shape, dtype=spec.tensor_meta.dtype, device="meta")


def _placed(result: torch.Tensor | None, placement: Placement) -> Placement | None:
    """A result that nobody asked for is absent, or an empty vector."""
    return None if result is None else Replicate() if result.shape == (0,) else placement


def _along(dim: int, rank: int, **operands: Any) -> dict[str, Placement]:
    """The operands that broadcast to a tensor of this rank, sharded where they have its dimension."""
    places = {name: dim + each.ndim - rank for name, each in operands.items() if each is not None}
    return {name: Shard(own) for name, own in places.items() if own >= 0 and operands[name].shape[own] != 1}


@_rule_of(tile.gemm.default)
def _gemm(call: Any) -> Ways:
    a, b = call.a, call.b
    if min(a.ndim, b.ndim) < 2:
        return
    rank = max(a.ndim, b.ndim)
    for dim in range(rank):
        factors = _along(dim, rank, a=a if dim != rank - 1 else None, b=b if dim != rank - 2 else None)
        if factors:
            yield [Shard(dim)], factors | _along(dim, rank, bias=call.bias)
    if call.activation == "none":
        yield [Partial()], {"a": Shard(a.ndim - 1), "b": Shard(b.ndim - 2), "bias": Partial()}


@_rule_of(tile._attention_forward.default, tile._attention_backward.default)
def _attention(call: Any) -> Ways:
    # Shards would drop the same places, or lose their sequences' offsets.
    if call.seed is not None or call.query_offsets is not None:
        return
    tensors = {name: each for name, each in vars(call).items() if isinstance(each, DTensorSpec)}
    for dim in (0, 1):
        if call.k.shape[dim] % call.k.mesh.size() == 0:
            sharded: dict[str, Placement] = {
                name: Shard(dim) for name, each in tensors.items() if each.ndim > 1 and each.shape[dim] != 1
            }
            yield [Shard(dim)] * 3 + [sharded.get("mask", Partial())], sharded


def _rows(call: Any, dim: int, *names: str) -> dict[str, Placement]:
    return {name: Shard(dim) for name in names if getattr(call, name, None) is not None}


@_rule_of(tile.scaled_gemm.default)
def _scaled_gemm(call: Any) -> Ways:
    for dim, name in enumerate("ab"):
        factor, scale = getattr(call, name), getattr(call, f"scale_{name}")
        # A shard need not end where a block of scales does.
        if scale.ndim < 2 or scale.shape[dim] in (1, factor.shape[dim]):
            yield [Shard(dim)], {name: Shard(dim)} | _along(dim, 2, bias=call.bias, **{f"scale_{name}": scale})


@_rule_of(tile._normalize.default, tile._normalize_backward.default)
def _norm(call: Any) -> Ways:
    for dim in range(call.x.ndim - call.dims):
        parameters = _along(dim, call.x.ndim, weight=call.weight, bias=call.bias)
        gradients = [parameters.get(name, Partial()) for name in ("weight", "bias")]
        others = gradients if hasattr(call, "grad") else [Shard(dim)] * 2
        yield [Shard(dim), *others], _rows(call, dim, "x", "grad", "mean", "scale") | parameters


@_rule_of(tile._softmax.default, tile._softmax_backward.default)
def _softmax(call: Any) -> Ways:
    rank = (call.y if hasattr(call, "y") else call.x).ndim
    for dim in range(rank):
        if dim != call.dim % rank:
            yield [Shard(dim)], _rows(call, dim, "x", "y", "grad")


@_rule_of(
    tile._cross_entropy.default,
    tile._cross_entropy_backward.default,
    tile._linear_cross_entropy.default,
    tile._linear_cross_entropy_backward.default,
)
def _loss(call: Any) -> Ways:
    sharded = _rows(call, 0, "x", "target", "peak", "log_total", *["grad"] * (call.reduction == _UNREDUCED))
    if call.x.ndim < 2:
        return
    if hasattr(call, "grad"):
        yield [Shard(0), Partial(), Partial()], sharded
    # The shards' means would each need a weight.
    elif call.reduction != _MEAN:
        yield [Shard(0) if call.reduction == _UNREDUCED else Partial(), Shard(0), Shard(0)], sharded
