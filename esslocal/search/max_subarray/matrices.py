"""The fixed-point weight matrix of a plain sum, dense or sparse.

Both grids implement `add_rows(first, stop, out)`, which adds the rows [first, stop) to the column
sums `out`, (width,).
"""

from typing import NamedTuple

import numpy as np

from esslocal.search.core.fixed_point import FixedPointScale
from esslocal.utils.jit import kernel, methods
from esslocal.utils.types import Array


@methods
class DenseGrid(NamedTuple):
    """A (height, width) float map, quantized by `scale` as it is read."""

    height: int
    width: int
    scores: Array
    scale: FixedPointScale

    def add_rows(self, first: int, stop: int, out: Array) -> None:
        for row in range(np.uint64(first), np.uint64(stop)):
            for column in range(self.width):
                out[column] += self.scale.quantize_weight(self.scores[row, column])


@methods
class SparseGrid(NamedTuple):
    """The coordinate-compressed matrix of §3.3, in compressed sparse row (CSR) form."""

    height: int
    width: int
    row_starts: Array
    """The index of each row's first point in `rows`, `columns` and `weights`."""
    rows: Array
    columns: Array
    weights: Array

    def add_rows(self, first: int, stop: int, out: Array) -> None:
        for point in range(self.row_starts[first], self.row_starts[stop]):
            out[self.columns[point]] += self.weights[point]


Grid = DenseGrid | SparseGrid


@kernel
def build_sparse_grid(
    columns: Array, rows: Array, weights: Array, width: int, height: int, scale: FixedPointScale
) -> SparseGrid:
    """Quantize points and group them by row with a counting sort.

    `columns` and `rows` are their compressed coordinates, (n,) like `weights`.
    """
    row_offsets, fixed_weights = np.zeros(height + 2, np.uint32), np.empty(len(rows), np.int64)
    for point in range(len(rows)):
        fixed_weights[point] = scale.quantize_weight(weights[point])
    for point in range(len(rows)):
        row_offsets[rows[point] + 2] += 1
    for row in range(height + 1):
        row_offsets[row + 1] += row_offsets[row]
    sorted_rows = np.empty(len(rows), np.uint32)
    sorted_columns, sorted_weights = np.empty(len(rows), np.uint32), np.empty(len(rows), np.int64)
    for point in range(len(rows)):
        next_row = np.uint32(rows[point] + 1)
        slot = row_offsets[next_row]
        sorted_columns[slot], sorted_weights[slot], row_offsets[next_row] = (
            columns[point],
            fixed_weights[point],
            slot + 1,
        )
        sorted_rows[slot] = rows[point]
    return SparseGrid(height, width, row_offsets, sorted_rows, sorted_columns, sorted_weights)
