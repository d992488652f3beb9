"""What a rewritten function's statements do.

A body is traced once, however often it runs. So a Python name cannot carry a value out of a run-time `if`, or from one
iteration to the next. Wherever Python would have it do so, the program is refused.
"""

from __future__ import annotations

import builtins
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

from torch_tile import _C
from torch_tile.language import loops, vectors
from torch_tile.language.buffers import Buffer, Element, Slice, Variable
from torch_tile.language.debugging import device_assert
from torch_tile.language.errors import OutsideKernelError, fail, here, unsupported
from torch_tile.language.kernels import ThreadBinding
from torch_tile.language.trace import Kind, Scope, current, emit, nested, snapshot
from torch_tile.language.values import Value, as_condition, if_then_else, is_scalar, only_where
from torch_tile.language.vectors import Vector, VectorBuffer, VectorElement

_USE_A_VARIABLE = "Make it a variable first: `{name} = T.alloc_var(dtype, init=...)`"


@dataclass(eq=False)
class Binding:
    value: Any
    scope: Scope
    where: _C.Location
    replaces_another_value: bool = False

    def lost_with(self) -> Scope | None:
        """The finished block outside which the name has no one meaning."""
        is_run_time = isinstance(self.value, Buffer | Slice | VectorBuffer) or _is_dynamic(self.value)
        for scope in self.scope.outward():
            if not scope.is_open and (is_run_time or (self.replaces_another_value and not scope.always_runs)):
                return scope
        return None


def _is_dynamic(thing: Any) -> bool:
    return isinstance(thing, Vector) or (
        isinstance(thing, Value) and (thing.constant is None or isinstance(thing, Element))
    )


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, Value) and isinstance(b, Value):
        return a.same_as(b)
    return a is b or (type(a) is type(b) and isinstance(a, int | float | str) and a == b)


def frozen(thing: Any, name: str = "value") -> Any:
    """What assignment keeps: whatever reads memory is evaluated here and now."""
    if isinstance(thing, Value):
        return thing.constant if thing.scalar == "i32" and not _is_dynamic(thing) else snapshot(thing, name)
    if isinstance(thing, Vector):
        return thing.frozen()
    if isinstance(thing, Slice):
        extents = [frozen(extent, name) for extent in thing.extents]
        return Slice(thing.buffer, [snapshot(start, name) for start in thing.origin], extents)
    if type(thing) in (tuple, list) and any(_is_dynamic(part) for part in thing):
        return type(thing)(part if _is_new_variable(part) else frozen(part, name) for part in thing)
    return thing


def _is_variable(thing: Any) -> bool:
    return isinstance(thing, Variable) or (isinstance(thing, VectorElement) and thing.is_variable)


def _is_new_variable(thing: Any) -> bool:
    return _is_variable(thing) and not thing.is_named


class Activation:
    """One call of a traced function."""

    def __init__(self, arguments: dict[str, Any], declare: Callable[[str, Any, Any], Any] | None = None) -> None:
        self._trace = current()
        self._home = self._trace.scope
        self._declare = declare
        where = here()
        self._bindings = {name: Binding(value, self._home, where) for name, value in arguments.items()}

    # Names.

    def read(self, name: str, value: Any) -> Any:
        binding = self._bindings.get(name)
        if binding is None or binding.value is not value:
            return value
        if (scope := binding.lost_with()) is not None:
            fail(
                f"{name} is used outside the {scope.kind.value} that assigned it ({binding.where.prefix[:-2]}). "
                + ("Allocate it further out" if isinstance(value, Buffer) else _USE_A_VARIABLE.format(name=name))
            )
        around_binding = set(binding.scope.outward())
        for scope in self._trace.scope.outward():
            if scope in around_binding:
                break
            scope.reads.add((self, name))
        return value

    def read_to_update(self, name: str, value: Any) -> Any:
        if isinstance(value, Buffer | Slice):
            fail(f"there is no arithmetic on whole tiles. Update the elements of {name} in a T.Parallel loop")
        return self.read(name, value)

    def bind(self, name: str, value: Any) -> Any:
        old = self._bindings.get(name)
        changes = old is not None and not _same(old.value, value)
        if changes:
            for scope in self._trace.scope.outward():
                if scope.kind in (Kind.LOOP, Kind.PARALLEL) and (self, name) in scope.reads:
                    fail(
                        f"{name} is read and then assigned in a loop, but a name carries nothing to the next "
                        f"iteration. {_USE_A_VARIABLE.format(name=name)}"
                    )
        elif old is not None and old.lost_with() is None and old.scope.is_open:
            old.value = value
            return value
        is_ambiguous = changes or (old is not None and old.replaces_another_value)
        self._bindings[name] = Binding(value, self._trace.scope, here(), is_ambiguous)
        return value

    def expect(self, name: str) -> None:
        self._trace.next_name = name

    def assign(self, name: str, value: Any) -> Any:
        self._trace.next_name = None
        if _is_new_variable(value):
            value.is_named = True
            return self.bind(name, value)
        old = self._bindings.get(name)
        if old is not None and _is_variable(old.value) and old.scope.is_open:
            if isinstance(old.value, VectorElement) and (is_scalar(value) or isinstance(value, Vector | Slice)):
                vectors.store(old.value.place, value)
                return old.value
            if is_scalar(value):
                old.value.buffer.assign(old.value.indices, value)
                return old.value
        return self.bind(name, frozen(value, name))

    def declare(self, name: str, value: Any, annotation: Any) -> Any:
        return value if self._declare is None else self.bind(name, self._declare(name, value, annotation))

    def evaluate_once(self, value: Any) -> Any:
        return frozen(value)

    def unpack(self, values: Any) -> Any:
        return frozen((values,) if isinstance(values, Value) else tuple(values))

    def container(self, thing: Any) -> Any:
        if not isinstance(thing, Buffer | Variable | VectorBuffer) and not all(
            s.kind in _PLAIN for s in self._trace.scope.outward()
        ):
            fail(f"a Python {type(thing).__name__} cannot be changed under run-time control flow. Use T.alloc_local")
        return thing

    def refuse_attribute(self, name: str) -> NoReturn:
        fail(f"a kernel cannot assign to an attribute (.{name})")

    # Control flow.

    def branch(self, test: Any) -> Iterator[bool]:
        if not _is_dynamic(test):
            yield bool(test)
            return
        condition, where = as_condition(test), here()
        if self._trace.kernel is None:
            yield from self._branch_around_kernels(condition)
            return
        arms = []
        for arm in (True, False):
            with nested(Kind.BRANCH) as scope:
                yield arm
            arms.append(scope.builder)
        emit().branch(where, condition, *arms)

    def _branch_around_kernels(self, condition: Value) -> Iterator[bool]:
        if condition.reads_memory:
            fail(f"{condition} reads a tensor, so this `if` must be inside T.Kernel", OutsideKernelError)
        for arm in (True, False):
            self._trace.launch_conditions.append(condition if arm else ~condition)
            with nested(Kind.BRANCH):
                yield arm
            self._trace.launch_conditions.pop()

    def range(self, function: Any) -> Any:
        return loops.serial if function is builtins.range else function

    def loop(self, items: Any) -> Iterator[Any]:
        if isinstance(items, ThreadBinding):
            return iter([Value(items)])
        if isinstance(items, builtins.range):
            items = loops.serial(items.start, items.stop, items.step)
        if not isinstance(items, loops.Loop):
            fail(
                f"a kernel cannot loop over a {type(items).__name__}. Use range, T.serial, T.Parallel or the like",
                TypeError,
            )
        return items.iterations

    def repeat(self, test: Callable[[], Any]) -> Iterator[None]:
        where = here()
        with nested(Kind.LOOP) as body:
            condition = test()
            if not _is_dynamic(condition):
                if condition:
                    fail("the condition of this `while` is always true. Test a variable from T.alloc_var")
                warnings.warn(f"{where.prefix}the condition of this `while` is always false", stacklevel=2)
                return
            leave = _C.Builder()
            leave.jump(where, True)
            emit().branch(where, ~as_condition(condition), leave, _C.Builder())
            yield None
        emit().repeat(where, body.builder)
        loops.pass_on_return(body)

    def jump(self, leaves_loop: bool) -> None:
        loops.jump(leaves_loop=leaves_loop)

    def refuse_loop_else(self) -> NoReturn:
        unsupported("a loop in a kernel cannot have an `else`")

    def result(self, value: Any) -> Any:
        for scope in self._trace.scope.outward():
            if scope is self._home:
                break
            if scope.kind not in _PLAIN:
                fail(f"`return` cannot be inside a {scope.kind.value}")
        return value if _is_new_variable(value) else frozen(value)

    def check(self, test: Any, message: Callable[[], Any]) -> None:
        if not _is_dynamic(test):
            if not test:
                fail(str(message()), AssertionError)
        elif self._trace.kernel is not None:
            device_assert(test, str(message()))
        elif not self._trace.is_eager or self._trace.constants is not None:
            if self._trace.launch_conditions:
                unsupported("an assert outside T.Kernel cannot be under a run-time `if`. Move it into the kernel")
            self._trace.assertions.append((as_condition(test), here().prefix + str(message())))

    # Expressions.

    def choose(self, test: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        if not _is_dynamic(test):
            return then() if test else otherwise()
        return vectors.lanewise(if_then_else)(test, self._conditionally(then), self._conditionally(otherwise))

    def both(self, left: Any, right: Callable[[], Any]) -> Any:
        if not _is_dynamic(left):
            return bool(left) and right()
        first = as_condition(left)
        return first & as_condition(only_where(first, self._conditionally(right)))

    def either(self, left: Any, right: Callable[[], Any]) -> Any:
        if not _is_dynamic(left):
            return bool(left) or right()
        first = as_condition(left)
        return first | as_condition(only_where(~first, self._conditionally(right)))

    def negate(self, operand: Any) -> Any:
        return ~as_condition(operand) if _is_dynamic(operand) else not operand

    def _conditionally(self, operand: Callable[[], Any]) -> Any:
        before, self._trace.is_conditional = self._trace.is_conditional, True
        try:
            return operand()
        finally:
            self._trace.is_conditional = before


_PLAIN = (Kind.FUNCTION, Kind.KERNEL)
