"""With `pytest -p torch_tile.as_tilelang`, tests written for TileLang run on torch_tile."""

from torch_tile._alias import alias_tilelang

alias_tilelang()
