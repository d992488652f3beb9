"""Runs PyTorch's operator and module databases through the backend, against eager.

Importing the databases freezes flags of `torch.backends`, so this is a program of its own. With no options it tries
two samples of every entry. An entry draws the same samples for a seed, whichever others are tried.
"""

import argparse
import contextlib
import copy
import functools
import logging
import multiprocessing
import random
import sys
import time
import types
import unittest
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import torch_tile

# The databases import this package, and only for a base class.
sys.modules.setdefault("expecttest", types.SimpleNamespace(TestCase=unittest.TestCase))

from torch.testing._internal.common_methods_invocations import op_db  # noqa: E402
from torch.testing._internal.common_modules import module_db  # noqa: E402
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, ReductionOpInfo, UnaryUfuncInfo  # noqa: E402

VIEW_NAMES = """
    T mT as_strided atleast_1d atleast_2d atleast_3d broadcast_to chunk diagonal dsplit expand expand_as flatten hsplit
    movedim narrow permute ravel reshape reshape_as select split split_with_sizes squeeze t tensor_split transpose
    unbind unflatten unfold unsqueeze view view_as vsplit
"""
# Their values are undefined, or depend on the order of equal elements or of writes.
UNCOMPARABLE = """
    empty empty_like empty_strided empty_permuted new_empty new_empty_strided resize_ resize_as_ topk scatter index_put
    index_copy put
"""


@dataclass
class Outcome:
    name: str
    is_core: bool
    compared: int = 0
    failed: int = 0
    untraceable: int = 0  # samples that PyTorch's tracing gets wrong under any backend
    lowered: bool | None = None  # unknown if no real sample made a graph


def is_core(op):
    """Pointwise operators, reductions and views."""
    return isinstance(op, UnaryUfuncInfo | BinaryUfuncInfo | ReductionOpInfo) or op.name in VIEW_NAMES.split()


def tensors(values):
    return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]


def observe(fn, args, kwargs, run, parameters=()):
    """The results and the gradients, and whatever else `run` gives."""
    args, kwargs = copy.deepcopy((args, kwargs))
    torch.manual_seed(0)
    result, extra = run(fn, *args, **kwargs)
    outputs = [each for each in tensors(result) if each.requires_grad and not each.is_complex()]
    inputs = [each for each in [*tensors((args, kwargs)), *parameters] if each.requires_grad]
    weights = [torch.arange(each.numel(), device=each.device).view(each.shape).cos().to(each.dtype) for each in outputs]
    gradients = torch.autograd.grad(outputs, inputs, weights, allow_unused=True) if outputs and inputs else ()
    gradients = [torch.zeros_like(x) if grad is None else grad for x, grad in zip(inputs, gradients, strict=False)]
    return (result, gradients), extra


def eagerly(fn, *args, **kwargs):
    return fn(*args, **kwargs), None


def traced_only(fn, *args, **kwargs):
    torch._dynamo.reset()
    return torch.compile(fn, backend="aot_eager")(*args, **kwargs), None


def compiled(fn, *args, **kwargs):
    torch._dynamo.reset()
    report = torch_tile.explain(fn, *args, **kwargs)
    return report.result, report


def assert_close(ours, eager, dtype):
    scale = max([each.nan_to_num(0, 0, 0).abs().max().item() for each in tensors(eager) if is_dense_real(each)] + [1])
    tolerance = {torch.float16: 4e-3, torch.bfloat16: 3e-2, torch.float32: 3e-5}.get(dtype, 1e-6)
    limits = {"rtol": tolerance, "atol": tolerance * min(scale, 100)} if dtype.is_floating_point else {}
    torch.testing.assert_close(ours, eager, equal_nan=True, **limits)


def is_real(tensor):
    return tensor.numel() > 0 and not tensor.is_complex()


def is_dense_real(tensor):
    return tensor.is_floating_point() and tensor.layout == torch.strided and tensor.numel() > 0


def check(outcome, fn, args, kwargs, dtype, parameters=()):
    """The backend's report, or None if the sample says nothing about the backend."""
    try:
        expected, _ = observe(fn, args, kwargs, eagerly, parameters)
    except Exception:
        return None
    try:
        ours, report = observe(fn, args, kwargs, compiled, parameters)
        if "aten.randint.low" in report.fallbacks or outcome.name in UNCOMPARABLE.split():
            ours, expected = tree_map_only(torch.Tensor, lambda x: x.to("meta"), (ours, expected))
            torch.testing.assert_close(ours, expected)
        else:
            assert_close(ours, expected, dtype)
    except Exception as error:
        # What tracing alone gets wrong is not ours.
        try:
            assert_close(observe(fn, args, kwargs, traced_only, parameters)[0], expected, dtype)
        except Exception:
            outcome.untraceable += 1
            return None
        shown = tree_map_only(torch.Tensor, lambda x: f"{x.dtype}{list(x.shape)}", (args, kwargs))
        outcome.failed += 1
        print(f"FAILED {outcome.name} {shown}: {type(error).__name__}: {str(error)[:400]}", flush=True)
        return None
    outcome.compared += 1
    return report


def sweep_operator(op, options, dtype, chooser, outcome):
    differentiable = op.supports_autograd and dtype in op.supported_backward_dtypes(options.device)
    wants_gradients = options.backward and differentiable and dtype.is_floating_point
    samples = list(op.sample_inputs(options.device, dtype, requires_grad=wants_gradients))
    for sample in chooser.sample(samples, min(options.samples, len(samples))):
        args = (sample.input, *sample.args)
        report = check(outcome, lambda *a, **k: op.op(*a, **k), args, sample.kwargs, dtype)
        if report is not None and report.graphs and all(is_real(x) for x in tensors((args, report.result))):
            outcome.lowered = outcome.lowered is not False and not report.fallbacks.keys() - {"aten.randint.low"}


def sweep_module(info, options, dtype, chooser, outcome):
    samples = info.module_inputs_func(info, options.device, dtype, options.backward, training=options.backward)
    for sample in chooser.sample(samples, min(options.samples, len(samples))):
        if sample.forward_input is None or info.is_lazy:
            continue
        module = info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs)
        module.to(options.device, dtype).train(options.backward)
        given = sample.forward_input
        fn = lambda *a, module=module, **k: module(*a, **k)  # noqa: E731
        check(outcome, fn, given.args, given.kwargs, dtype, list(module.parameters()))


ENTRIES = {
    "operators": {f"{op.name}.{op.variant_test_name}".rstrip("."): op for op in op_db},
    "modules": {info.name: info for info in module_db},
}


def sweep(options, deadline, key):
    """None if the time is up."""
    if time.time() > deadline:
        return None
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.compiler.config.force_disable_caches = True
    torch.manual_seed(options.seed)
    database, name = key
    entry, chooser = ENTRIES[database][name], random.Random(f"{options.seed} {name}")
    outcome = Outcome(name, database == "operators" and is_core(entry))
    supported = entry.supported_dtypes(options.device)
    if dtypes := [dtype for each in options.dtypes if (dtype := getattr(torch, each)) in supported]:
        with torch_tile.simulate(options.simulate) if options.simulate else contextlib.nullcontext():
            run = sweep_operator if database == "operators" else sweep_module
            run(entry, options, chooser.choice(dtypes), chooser, outcome)
    if options.device == "cuda":
        # A kernel's fault would otherwise make every later sample look like one that eager refuses.
        try:
            torch.cuda.synchronize()
        except RuntimeError as error:
            print(f"FAILED {name} or an entry before it broke the GPU's context: {str(error)[:100]}", flush=True)
            outcome.failed += 1
    return outcome


def summarize(outcomes):
    if core := [each for each in outcomes if each.is_core and each.lowered is not None]:
        left = sorted(each.name for each in core if not each.lowered)
        print(f"Lowered {len(core) - len(left)} of {len(core)} real pointwise, reduction and view entries.")
        print("Left to ATen:", *left)
    print("Wrong under aot_eager too:", *sorted(each.name for each in outcomes if each.untraceable))
    compared, failed = sum(each.compared for each in outcomes), sum(each.failed for each in outcomes)
    print(f"{len(outcomes)} entries, {compared} samples right, {failed} failures")
    return failed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only entries whose names start with these")
    parser.add_argument("--databases", nargs="+", choices=ENTRIES, default=list(ENTRIES))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--simulate", metavar="CHIP")
    parser.add_argument("--dtypes", nargs="+", default=["float32"], help="each entry gets one of these")
    parser.add_argument("--backward", action="store_true")
    parser.add_argument("--entries", type=int, help="how many to draw")
    parser.add_argument("--samples", type=int, default=2, help="for each entry")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="after which no further entry is begun")
    options = parser.parse_args()

    prefixes = tuple(options.names) or ""
    keys = [(each, name) for each in options.databases for name in ENTRIES[each] if name.startswith(prefixes)]
    keys = random.Random(options.seed).sample(keys, min(options.entries or len(keys), len(keys)))
    work = functools.partial(sweep, options, time.time() + options.seconds)
    if options.jobs == 1:
        outcomes = list(map(work, keys))
    else:
        with ProcessPoolExecutor(
            options.jobs, multiprocessing.get_context("spawn"), torch.set_num_threads, [1]
        ) as pool:
            outcomes = list(pool.map(work, keys))
    if None in outcomes:
        print(f"There was no time for {outcomes.count(None)} entries.")
    return bool(summarize([each for each in outcomes if each is not None]))


if __name__ == "__main__":
    sys.exit(main())
