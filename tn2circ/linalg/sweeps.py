"""Canonical forms and truncation of a tree, whose nodes are listed children first.

Each returns a tensor for each node and a log scale. The root has norm 1, and every
other tensor is an isometry from its last axis.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tn2circ.linalg.factors import Factor, Node, absorb, across
from tn2circ.linalg.truncation import Truncation
from tn2circ.scaled.floats import double

# Given a node, the state across the bond above it and the shape of that matrix's rows: the
# columns to project those rows on.
Choose = Callable[[int, Tensor, list[int]], Tensor]

_MIN_CHOLESKY_SIZE = 64  # real columns, below which Householder's QR is as fast
_MAX_AMPLIFICATION = 1e4  # of rounding, in the orthogonality of Q
_MAX_NORM = 1e100  # whose square, and its inverse, are still far inside the float range


def canonical_form(nodes: Sequence[Node]) -> tuple[list[Tensor], float]:
    """Return the same function, by QR from the leaves up."""
    tensors, inside = [], dict[int, Factor]()
    for number, node in enumerate(nodes):
        units, shape = _units(node, inside)
        if number < len(nodes) - 1:
            q, r = _qr(units.matrix)
            tensors.append(q.reshape(*shape, -1))
            inside[number] = Factor(r, units.exponent)
    root, log_norm = units.normalised()
    return [*tensors, root.reshape(*shape, -1)], log_norm


def truncate(
    nodes: Sequence[Node], basis: Callable[[Tensor], Tensor]
) -> tuple[list[Tensor], float]:
    """Return the projection on the `basis` of each bond's matrix, such as a `Truncation`'s.

    Each subspace lies in the product of its children's. The discarded parts are therefore
    orthogonal, and the root of their summed squares is the error itself.
    """
    tensors: dict[int, Tensor] = {}

    def choose(number: int, matrix: Tensor, shape: list[int]) -> Tensor:
        vectors = basis(matrix)
        tensors[number] = vectors.reshape(*shape, -1)
        return vectors

    root, log_norm = project(nodes, choose)
    return [*(tensors[k] for k in range(len(tensors))), root], log_norm


def project(nodes: Sequence[Node], choose: Choose) -> tuple[Tensor, float]:
    """Project each subtree in turn, from the leaves up; return the root and its log norm.

    The rest of the tree enters by its triangular factor alone, so no Q is ever formed.
    """
    first_visited = [root := len(nodes) - 1]
    while inner := [k for k in nodes[first_visited[-1]].children if k >= 0]:
        first_visited.append(inner[0])
    inside: dict[int, Factor] = {}
    for number in sorted(set(range(root)).difference(first_visited)):
        inside[number] = _units(nodes[number], inside, keeps=True)[0].reduced()

    stack: list[tuple[int, Factor | None, int]] = [(root, None, 0)]
    while True:
        number, outside, start = stack.pop()
        node = nodes[number]
        for axis, child in enumerate(node.children[start:], start):
            if child >= 0:
                inside.pop(child, None)
                below, _ = absorb(node, [*map(inside.get, node.children), outside], axis)
                stack += (number, outside, axis + 1), (child, below.reduced(), 0)
                break
        else:
            units, shape = _units(node, inside)
            if outside is None:
                tensor, log_norm = units.normalised()
                return tensor.reshape(*shape, -1), log_norm
            vectors = choose(number, across(units, outside), shape)
            inside[number] = Factor(vectors.mH.mm(units.matrix), units.exponent)


def split_dense(tensor: Tensor, truncation: Truncation) -> tuple[list[Tensor], float]:
    """Return the cores of a dense tensor's train, and their log scale."""
    (rest, log_norm), cores = _normalise(tensor), []
    for states in tensor.shape[:-1]:
        matrix = rest.reshape(len(rest) * states, -1)
        vectors = truncation.basis(matrix)
        cores.append(vectors.reshape(len(rest), states, -1))
        rest = vectors.mH @ matrix
    last, log_kept = _normalise(rest)
    return [*cores, last.reshape(len(rest), -1, 1)], log_norm + log_kept


def _qr(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Return Q and R, by Cholesky's faster route where that is accurate."""
    rows, columns = matrix.shape
    if rows >= columns >= _MIN_CHOLESKY_SIZE / (1 + matrix.is_complex()) and matrix.is_cpu:
        r, has_failed = torch.linalg.cholesky_ex(gram := matrix.mH @ matrix, upper=True)
        if not has_failed:
            inverse = torch.linalg.solve_triangular(r.mH, gram.diag().sqrt().diag(), upper=False)
            if torch.linalg.vector_norm(inverse) ** 2 < _MAX_AMPLIFICATION:
                return torch.linalg.solve_triangular(r, matrix, upper=True, left=False), r
    return torch.linalg.qr(matrix)


def _normalise(tensor: Tensor) -> tuple[Tensor, float]:
    """Return a tensor as one row of norm 1, and the log of its norm."""
    row = tensor.reshape(1, -1).to(double(tensor.dtype))
    if 1 / _MAX_NORM < (norm := torch.linalg.vector_norm(row).item()) < _MAX_NORM:
        return row / norm, math.log(norm)
    column, log_norm = Factor(row.T, 0.0).normalised()
    return column.T, log_norm


def _units(node: Node, inside: dict[int, Factor], keeps: bool = False) -> tuple[Factor, list[int]]:
    """Return a node's units, given its children's, which it forgets unless it `keeps` them."""
    factors = [inside.get(k) if keeps else inside.pop(k, None) for k in node.children]
    return absorb(node, [*factors, None], len(factors))
