"""The messages of a sweep: the units of a bond, as coefficients in an orthonormal basis.

Units may drift further apart than any float's range, so each can have an exponent of its own.
Off the CPU each always has, because to find that one would do means waiting for the device.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from tn2circ.limits import check_size
from tn2circ.scaled import Numbers, UnitScaled, lift
from tn2circ.scaled.floats import LN2, double, ldexp, sizes_of
from tn2circ.scaled.per_unit import finite

_RANGE = 100  # bits between the columns that share an exponent
_SMALLEST = 4.0**-_RANGE
_CACHED_ENTRIES = 2**16


class Node(NamedTuple):
    """A tensor with an axis for each child, and a last one for its parent.

    A child is an earlier node, or if negative, an open leg. A `copy` is the tensor
    (k, k, k) that makes a Hadamard product, given as its identity matrix.
    """

    children: tuple[int, ...]
    tensor: Numbers
    is_copy: bool = False


class Factor(NamedTuple):
    """`matrix * 2**exponent`, as (basis, unit), with one exponent or one for each unit."""

    matrix: Tensor
    exponent: float | Tensor

    def reduced(self) -> "Factor":
        """Return the same units in a basis that is no larger than their number."""
        return Factor(triangle(self.matrix), self.exponent)

    def balanced(self) -> tuple[Tensor, Tensor]:
        """Return the matrix with each column near 1, and their exponents, -inf for a zero."""
        shift = sizes_of(self.matrix).amax(0).log2().ceil()
        return ldexp(self.matrix, -finite(shift)), shift + self.exponent

    def normalised(self) -> tuple[Tensor, float]:
        """Return the units with norm 1 in all, and the log of their norm; 0 if they vanish."""
        matrix, exponent = self.balanced()
        top = finite(exponent.max())
        matrix = matrix * (exponent - top).exp2()
        norm = torch.linalg.vector_norm(matrix).item() or 1.0
        return matrix / norm, top.item() * LN2 + math.log(norm)


def triangle(matrix: Tensor) -> Tensor:
    """Return the R of a tall matrix's QR decomposition, and any other matrix as it is."""
    rows, columns = matrix.shape
    if rows <= columns:
        return matrix
    # LAPACK passes over the whole matrix for each column, so its blocks had better stay cached.
    if rows > 2 * (step := max(8 * columns, _CACHED_ENTRIES // columns)) and matrix.is_cpu:
        matrix = torch.cat([triangle(block) for block in matrix.split(step)])
    return torch.linalg.qr(matrix, mode="r").R


def across(inside: Factor, outside: Factor) -> Tensor:
    """Return the state as a matrix across a bond, up to a factor, given its two sides."""
    if isinstance(inside.exponent, float) and isinstance(outside.exponent, float):
        return linear(inside.matrix, outside.matrix)
    (a, a_exponent), (b, b_exponent) = inside.balanced(), outside.balanced()
    exponent = a_exponent + b_exponent
    return (a * (exponent - finite(exponent.max())).exp2()) @ b.T


def absorb(node: Node, factors: Sequence[Factor | None], axis: int) -> tuple[Factor, list[int]]:
    """Return the units of one axis of a node, and the shape of their basis.

    Each other axis is multiplied by its factor; None is the identity.
    """
    tensor = node.tensor
    if isinstance(tensor, UnitScaled) or not (tensor.is_cpu or node.is_copy):
        return _absorb_per_unit(lift(tensor), factors, axis)
    if node.is_copy:
        others = [f or Factor(tensor, 0.0) for k, f in enumerate(factors) if k != axis]
        (a, a_exponent), (b, b_exponent) = (factor.balanced() for factor in others)
        check_size("A product layer, written out,", [len(a), *b.shape], 3 * a.itemsize)
        return _settle((a[:, None] * b).flatten(0, 1), a_exponent + b_exponent), [len(a), len(b)]

    matrices, exponent = {}, 0.0
    for k, factor in enumerate(factors):
        if factor is not None:
            if not isinstance(factor.exponent, float):
                return _absorb_per_unit(lift(tensor), factors, axis)
            matrices[k], exponent = factor.matrix, exponent + factor.exponent
    matrix, shape = _multiply(tensor, matrices, axis)
    squares = torch.linalg.vecdot(matrix, matrix, dim=0)
    sizes = (squares.real if squares.is_complex() else squares).tolist()
    # If every column is of moderate size, nothing that counts has left the float range.
    if not (min(sizes) > _SMALLEST and (total := sum(sizes)) < 1 / _SMALLEST):
        return _absorb_per_unit(lift(tensor), factors, axis)
    if abs(shift := round(math.log2(total) / 2)) > _RANGE // 4:
        matrix, exponent = matrix * 2.0**-shift, exponent + shift
    return Factor(matrix, exponent), shape


def _absorb_per_unit(
    tensor: UnitScaled, factors: Sequence[Factor | None], axis: int
) -> tuple[Factor, list[int]]:
    matrices, exponents, shape = {}, tensor.exponent, list(tensor.shape)

    def around(k: int) -> Tensor:  # a node may have more axes than torch's arithmetic allows
        return exponents.reshape(math.prod(shape[:k]), shape[k], -1)

    for k, factor in enumerate(factors):
        if factor is not None:
            matrices[k], shifts = factor.balanced()
            exponents = around(k) + shifts[:, None]
    top = (exponents := around(axis)).amax((0, 2), keepdim=True)
    tensor = UnitScaled(tensor.mantissa.reshape(exponents.shape), exponents)
    matrix, shape = _multiply(tensor.relative_to(finite(top)).reshape(shape), matrices, axis)
    return _settle(matrix, top.flatten()), shape


def _multiply(tensor: Tensor, matrices: dict[int, Tensor], axis: int) -> tuple[Tensor, list[int]]:
    shape = list(tensor.shape)
    if tensor.dtype != (dtype := double(tensor.dtype)):
        tensor = tensor.to(dtype)
    for k, matrix in matrices.items():
        if k == 0:
            tensor = matrix.mm(tensor.reshape(shape[0], -1))
        elif k == len(shape) - 1:
            tensor = linear(tensor.reshape(-1, shape[k]), matrix)
        else:
            tensor = matrix @ tensor.reshape(math.prod(shape[:k]), shape[k], -1)
        shape[k] = matrix.shape[0]
    units = shape.pop(axis)
    if axis == 0:
        return tensor.reshape(units, -1).t(), shape
    if axis < len(shape):
        tensor = tensor.reshape(math.prod(shape[:axis]), units, -1).mT
    return tensor.reshape(-1, units), shape


def _settle(matrix: Tensor, exponent: Tensor) -> Factor:
    """Return a factor with one exponent, which is faster, if its columns are close enough."""
    matrix, exponent = Factor(matrix, exponent).balanced()
    gaps = exponent - (top := finite(exponent.max()))
    if not matrix.is_cpu or finite(gaps).min() < -_RANGE:
        return Factor(matrix, exponent)
    return Factor(matrix * gaps.exp2(), top.item())
