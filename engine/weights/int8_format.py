"""The sizes in a matrix's int8 copy, which `int8.py` describes. This needs no torch, so the planner can use it."""

from trickletune.engine.units import MIB

VERSION = 1
"""Raise this with any change to the layout, so that copies are made again."""
ROTATION_WIDTH = 64
"""The width of the Hadamard blocks. Both dimensions of a tile are padded with zeros to a multiple of it."""
TILE_WEIGHTS = 16 * MIB
"""The most weights in a tile of a linear layer."""
_HEAD_TILE_WEIGHTS, _MOST_HEAD_TILE_ROWS = 4 * MIB, 4096  # a tile of the head also makes a tile of logits
_SCALE_BYTES = 4


def padded(size: int) -> int:
    return size + -size % ROTATION_WIDTH


def rows_per_tile(columns: int, is_head: bool) -> int:
    rows = min(_MOST_HEAD_TILE_ROWS, _HEAD_TILE_WEIGHTS // columns) if is_head else TILE_WEIGHTS // columns
    return max(ROTATION_WIDTH, rows - rows % ROTATION_WIDTH)


def stored_bytes(rows: int, columns: int, tile_rows: int) -> int:
    """Return the bytes of so many rows: each weight twice, a scale for each row, and one for each tile's column."""
    tiles = -(-rows // tile_rows)
    return 2 * padded(rows) * padded(columns) + _SCALE_BYTES * (padded(rows) + tiles * padded(columns))
