"""Objects that keep variables of a kernel, and those that deal out tiles to persistent blocks."""

import ast
import inspect
from typing import Any

from torch_tile.carver.arch import driver
from torch_tile.language import source
from torch_tile.language.buffers import Element, new_variable
from torch_tile.language.dtypes import INT32
from torch_tile.language.functions import Macro
from torch_tile.language.loops import strip_coordinates
from torch_tile.language.scalars import ceildiv
from torch_tile.language.values import Value, as_index


def meta_class(cls: type) -> type:
    """Makes a macro of each method that stores into an element."""
    for name, method in list(vars(cls).items()):
        if inspect.isfunction(method) and not name.startswith("__"):
            nodes = ast.walk(source.definition(method)[0])
            if any(isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store) for node in nodes):
                setattr(cls, name, Macro(method))
    return cls


def _current(variable: str) -> Any:
    def read(scheduler: Any) -> Element:
        element: Element = getattr(scheduler, variable)[0]
        return element

    return property(read)


class BaseTileScheduler:
    """A subclass sets `_total_tiles`, and has `update_current_idx` store `_m_idx[0]` and `_n_idx[0]`."""

    m_idx, n_idx, linear_idx, current_iter = map(_current, ("_m_idx", "_n_idx", "_linear_idx", "_current_iter"))

    def __init__(self, stateful: bool = True, name: str | None = None) -> None:
        self._total_tiles: Any = 0
        if stateful:
            names = (f"{name or 'tile'}_{part}" for part in ("m", "n", "index", "turn"))
            self._m_idx, self._n_idx, self._linear_idx, self._current_iter = (new_variable(n, INT32) for n in names)

    def update_current_idx(self, linear_idx: Any) -> None:
        raise NotImplementedError(f"{type(self).__name__} must say which tile an index stands for")

    def _move(self, index: Any, turn: Any) -> None:
        self._linear_idx[0], self._current_iter[0] = index, turn
        self.update_current_idx(self.linear_idx)

    def init(self, worker_id: Any) -> None:
        self._move(worker_id, 0)

    def next_tile(self, step: Any) -> None:
        self._move(self.linear_idx + step, self.current_iter + 1)

    def valid(self) -> Any:
        return self.linear_idx < self._total_tiles


class PersistentTileScheduler(BaseTileScheduler):
    """Gives a worker every `num_workers`-th tile. Tiles are numbered in strips of `swizzle_size` columns or rows."""

    def __init__(
        self,
        num_m_tiles: Any,
        num_n_tiles: Any,
        num_workers: Any = None,
        swizzle_size: Any = 1,
        column_major: bool = True,
        cluster_size: int = 1,
        stateful: bool = True,
        name: str | None = None,
    ) -> None:
        super().__init__(stateful, name)
        self.num_workers = driver.get_num_sms() // cluster_size if num_workers is None else num_workers
        self.swizzle_size, self.cluster_size = swizzle_size, cluster_size
        self._order = 1 if column_major else -1
        self._sizes = as_index(ceildiv(num_m_tiles, cluster_size)), as_index(num_n_tiles)
        self._total_tiles = self._sizes[0] * self._sizes[1]

    def coord(self, tile_id: Any) -> tuple[Value, ...]:
        along, across = self._sizes[:: self._order]
        return strip_coordinates(as_index(tile_id), along, across, self.swizzle_size)[:: self._order]

    def update_current_idx(self, linear_idx: Any) -> None:
        self._m_idx[0], self._n_idx[0] = self.coord(linear_idx)

    def next_tile(self, step: Any = None) -> None:
        super().next_tile(self.num_workers if step is None else step)
