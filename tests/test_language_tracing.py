"""What Python's statements and operators mean in a kernel."""

import importlib.util
import linecache

import pytest
import torch
from language_checks import assert_equal, integers, refused, run

import torch_tile.language as T

Ints = T.Tensor((8,), T.int32)


def test_chained_assignment_evaluates_once_and_converts_for_each_target(device):
    @T.prim_func
    def chain(a: T.Tensor((8,), "float32"), b: Ints, c: T.Tensor((8,), torch.float16)):
        with T.Kernel(1):
            for i in T.Parallel(8):
                a[i] = b[i] = c[i] = a[i] + 1.5

    a = torch.arange(8.0, device=device)
    b, c = torch.empty(8, dtype=torch.int32, device=device), torch.empty(8, dtype=torch.float16, device=device)
    expected = a + 1.5
    run(chain, a, b, c)
    assert_equal((a, b, c), (expected, expected.int(), expected.half()))


def test_names_are_snapshots_and_tuples_swap(device):
    @T.prim_func
    def swap(a: Ints, b: Ints, c: Ints):
        with T.Kernel(1):
            for i in T.Parallel(8):
                before = a[i]
                a[i], b[i] = b[i], a[i]
                c[i] = before

    a, b, c = (integers(8, device=device, dtype=torch.int32) for _ in range(3))
    expected = b.clone(), a.clone(), a.clone()
    run(swap, a, b, c)
    assert_equal((a, b, c), expected)


def test_variables_loops_and_jumps_act_as_in_python(device):
    def reference(n):
        total, steps = 0, 0
        for k in range(n, -1, -3):
            if k == 5:
                continue
            if total > 30:
                break
            total += k
        while n > 1:
            n = n // 2 if n % 2 == 0 else 3 * n + 1
            steps += 1
        return total * 1000 + steps

    @T.prim_func
    def count(x: Ints, y: Ints):
        with T.Kernel(1):
            for i in T.Parallel(8):
                n, total, steps = T.alloc_var(T.int32, x[i]), T.alloc_var(T.int32), T.alloc_var("int32", init=0)
                for k in range(n, -1, -3):
                    if k == 5:
                        continue
                    if total > 30:
                        break
                    total += k
                while n > 1:
                    n = n // 2 if n % 2 == 0 else 3 * n + 1
                    steps += 1
                y[i] = total * 1000 + steps

    inputs = [-2, 0, 1, 5, 8, 11, 20, 27]
    y = torch.empty(8, dtype=torch.int32, device=device)
    run(count, torch.tensor(inputs, dtype=torch.int32, device=device), y)
    assert y.tolist() == [reference(n) for n in inputs]


def test_conditions_evaluate_only_what_python_would(device):
    @T.prim_func
    def neighbours(x: Ints, y: Ints):
        with T.Kernel(1):
            tile = T.alloc_shared((8,), T.int32)
            T.copy(x, tile)
            for i in T.Parallel(8):
                if (i > 0 and tile[i - 1] > 0) or not -2 < tile[i] <= 2:
                    y[i] = tile[i + 1] if i < 7 else -100
                elif 1 > 2:
                    y[i] = 1 // 0
                else:
                    y[i] = 50

    x = [1, 0, 3, -2, 0, 0, 2, 1]
    y = torch.empty(8, dtype=torch.int32, device=device)
    run(neighbours, torch.tensor(x, dtype=torch.int32, device=device), y)
    assert y.tolist() == [[*x, -100][i + 1] if (i > 0 and x[i - 1] > 0) or not -2 < x[i] <= 2 else 50 for i in range(8)]


def test_integer_operators_round_as_python_does(device):
    @T.prim_func
    def arithmetic(x: Ints, y: T.Tensor((8, 7), T.int32)):
        with T.Kernel(1):
            for i in T.Parallel(8):
                v = x[i]
                y[i, 0], y[i, 1], y[i, 2], y[i, 3] = v // 2, v % -3, v >> 1, ~v
                y[i, 4], y[i, 5], y[i, -1] = T.truncdiv(v, 2), T.ceildiv(v, 4), abs(v) ** 3

    x = torch.arange(-7, 9, 2, dtype=torch.int32, device=device)
    y = torch.empty(8, 7, dtype=torch.int32, device=device)
    run(arithmetic, x, y)
    assert y.tolist() == [[v // 2, v % -3, v >> 1, ~v, int(v / 2), -(-v // 4), abs(v) ** 3] for v in x.tolist()]


@pytest.mark.parametrize(
    ("a", "b", "result"),
    [
        (T.float16, 0.5, "float32"),
        (T.float16, 2, "float16"),
        (T.uint8, 4, "int32"),
        (T.bfloat16, T.float16, "float16"),
        (T.bfloat16, T.float8_e4m3fn, "bfloat16"),
        (T.float8_e5m2, T.int64, "float8_e5m2"),
        (T.int32, T.uint32, "uint32"),
        (T.int64, T.uint32, "int64"),
        (T.int8, T.int8, "int8"),
        (T.bool, T.int8, "int8"),
    ],
)
def test_promotion(a, b, result):
    n = T.dynamic("n")
    left, right = a(n), b(n) if callable(b) else b
    assert (left * right).dtype == (right * left).dtype == result


def test_dtypes_have_many_spellings():
    assert T.dtype(torch.bfloat16) == T.dtype("bfloat16") == T.bfloat16 == "bfloat16"
    assert (T.float, T.int, T.uint, T.dtype(float)) == ("float32", "int32", "uint32", "float32")
    assert (T.float16.bits, T.float16.bytes, T.tfloat32.as_torch()) == (16, 2, torch.float32)
    assert T.Tensor[[4, 8], T.half].shape == [4, 8]
    with pytest.raises(TypeError, match="'float17' is not a dtype"):
        T.dtype("float17")


def test_macros_take_scalars_by_value_and_references_by_place(device):
    @T.macro
    def power(x, n):
        if n == 0:
            return 1
        return x * power(x, n - 1)

    @T.macro
    def replace(place: T.Ref, old, index: T.Ref):
        index += 1
        place = 0
        place += power(old, 3)
        return old, place

    @T.prim_func
    def cubes(x: Ints, y: Ints):
        with T.Kernel(1):
            for i in T.Parallel(8):
                at = T.alloc_var(T.int32, i)
                old, new = replace(x[at], x[at], at)
                y[i] = old + new + at

    x, y = integers(8, device=device, dtype=torch.int32), torch.empty(8, dtype=torch.int32, device=device)
    before = x.clone()
    run(cubes, x, y)
    assert_equal((x, y), (before**3, before + before**3 + torch.arange(1, 9, device=device).int()))


def test_a_literal_assigned_under_a_run_time_condition_is_refused():
    with refused(r"v is used outside the run-time if that assigned it .*T\.alloc_var"):

        @T.prim_func
        def relu(x: Ints):
            with T.Kernel(8, threads=1) as i:
                v = x[i]
                if v < 0:
                    v = 0
                x[i] = v  # here


def test_the_other_arm_does_not_see_an_assignment():
    with refused("v is used outside the run-time if"):

        @T.prim_func
        def arms(x: Ints):
            with T.Kernel(8, threads=1) as i:
                v = 1
                if x[i] < 0:
                    v = 2
                else:
                    x[i] = v  # here


def test_a_name_carried_between_iterations_is_refused():
    with refused(r"s is read and then assigned in a loop.*T\.alloc_var"):

        @T.prim_func
        def total(x: Ints):
            with T.Kernel(1):
                s = 0
                for i in range(8):
                    s += x[i]  # here


def test_a_loop_index_does_not_store_into_a_variable_of_its_name():
    with refused("i is used outside the loop"):

        @T.prim_func
        def shadow(x: Ints):
            with T.Kernel(1, threads=1):
                i = T.alloc_var(T.int32)
                for i in range(8):
                    x[i] = 0
                x[0] = i  # here


@T.macro
def identity(x):
    return x


@T.macro
def mistake(kind, x, i):
    tile = T.alloc_shared((8, 8), T.float16)
    if kind == "is ambiguous":
        x[0] = x[1] / 2  # here
    elif kind == "takes integers":
        x[0] = tile[0, 0] // 2  # here
    elif kind == "has 2 axes, but is indexed with 1":
        tile[0] = 1  # here
    elif kind == "index 8 is outside axis 1 of tile":
        tile[0, 8] = 1  # here
    elif kind == "no arithmetic on whole tiles":
        tile += 1  # here
    elif kind == "Python needs its value":
        x[0] = max(i, 3)  # here
    elif kind == "cannot loop over a list":
        for k in [1, 2]:  # here
            x[k] = 0
    elif kind == "always true":
        while True:  # here
            x[0] = 0
    elif kind == "`return` cannot be inside":
        if i > 2:
            return  # here
    elif kind == "cannot be part of a run-time":
        x[0] = identity(1) if i > 2 else 0  # here
    elif kind == "cannot be changed under run-time control flow":
        values = [0]
        if i > 2:
            values[0] = 1  # here
    elif kind == "cannot assign to an attribute":
        tile.name = "other"  # here
    elif kind == "inner extents differ":
        T.gemm(tile[:, :4], tile, T.alloc_fragment((8, 8), T.float32))  # here
    elif kind == "differ in shape":
        T.copy(x, tile)  # here
    elif kind == "only scalar statements":
        for _ in T.Parallel(8):
            T.gemm(tile, tile, T.alloc_fragment((8, 8), T.float32))  # here
    elif kind == "a parallel loop cannot share it out":
        own = T.alloc_local((8,), T.int32)
        for j in T.Parallel(8):
            own[j] = 0  # here
    elif kind == "too few":
        assert 1 > 2, "too few"  # here
    elif kind == "T.call_extern is not supported: it embeds C source":
        T.call_extern("handle", "f")  # here
    elif kind == "T.gemm_sp is not supported: 2:4 sparsity":
        T.gemm_sp(tile, tile, tile, tile)  # here
    elif kind == "T.alloc_tmem is not supported: it is only for Blackwell":
        T.alloc_tmem((8, 8), T.float32)  # here


def _mistakes():
    with open(__file__, encoding="utf-8") as file:
        lines = file.read().splitlines()
    starts = [n for n, line in enumerate(lines) if line.startswith(("    if kind ==", "    elif kind =="))]
    return [(lines[n].split('"')[1], next(m + 1 for m in range(n, n + 9) if "# here" in lines[m])) for n in starts]


@pytest.mark.parametrize(("message", "line"), _mistakes())
def test_errors_name_the_line(message, line):
    with pytest.raises((T.TraceError, TypeError, AssertionError)) as error:

        @T.prim_func
        def wrong(x: Ints):
            with T.Kernel(8) as i:
                mistake(message, x, i)

    assert f"test_language_tracing.py:{line}: " in str(error.value)
    assert message in str(error.value)


SOURCE = """
from __future__ import annotations
import torch_tile.language as T

class Größe:
\t__step = 3

\tdef make(self, länge):
\t\t@T.prim_func
\t\tdef zähle(结果: T.Tensor((länge,), "int32")):
\t\t\t'''A docstring
at the margin.'''
\t\t\twith T.Kernel(1):
\t\t\t\tfor é in T.Parallel(8):
\t\t\t\t\t结果[é] = é * self.__step
\t\treturn zähle
"""


@pytest.mark.parametrize("home", ["file", "notebook"])
def test_unusual_sources(home, real_device, tmp_path, monkeypatch):
    if home == "file":
        path = tmp_path / "größe.py"
        path.write_bytes(SOURCE.replace("\n", "\r\n").encode())
        spec = importlib.util.spec_from_file_location("größe", path)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        names = vars(module)
    else:
        # As IPython keeps a cell.
        monkeypatch.setitem(linecache.cache, "<cell 1>", (len(SOURCE), None, SOURCE.splitlines(True), "<cell 1>"))
        exec(compile(SOURCE, "<cell 1>", "exec"), names := {})
    out = torch.empty(8, dtype=torch.int32, device=real_device)
    run(names["Größe"]().make(8), out)
    assert out.tolist() == list(range(0, 24, 3))


def test_a_function_without_source_is_refused():
    exec("def kernel(): pass", names := {})
    with pytest.raises(T.TraceError, match="the source of kernel cannot be found"):
        T.prim_func(names["kernel"])
