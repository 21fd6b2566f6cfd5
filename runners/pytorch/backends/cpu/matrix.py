"""A matrix in panels, as kernels see it."""

from typing import NamedTuple

from .native import Buffer, Product, call, helper


class Matrix(NamedTuple):
    """A linear layer's weight. Its output is padded with zeros to whole panels."""

    product: Product
    address: int
    panel_bytes: int
    panels: int  # of one expert, where several lie one after another
    depth: int  # steps in a panel


NO_MATRIX = Matrix(Product(0), 0, 0, 0, 0)


@helper
def panels_of(w: Matrix, first: int, count: int) -> Matrix:
    return Matrix(w.product, w.address + first * w.panel_bytes, w.panel_bytes, count, w.depth)


@helper
def multiply(x: Buffer, rows: int, w: Matrix, y: Buffer, add: int, ahead: int) -> None:
    """y = x @ w.T, or y += that; prefetches what lies `ahead` bytes past the weights in use."""
    left, right = (x.address, x.row_bytes, rows), (w.address, w.panel_bytes, w.panels, w.depth)
    call(w.product, left + right + (y.address, y.row_bytes, add, ahead))
