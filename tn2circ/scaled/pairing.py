"""Einsums as sequences of pairwise products, on tensors of shape (fold, row, unit).

The unit axis is flat, and labels say how to unflatten it. A tensor that all
rows share has a row axis of size 1.
"""

import functools
import math
from collections.abc import Sequence

import opt_einsum
from torch import Tensor

Labels = tuple[int, ...]

_MAX_GROWTH = 8  # of an intermediate result, over the largest operand
_MAX_EXHAUSTIVE = 8  # operands
_NOMINAL_ROWS = 256  # paths are chosen once, for a batch of this size


class Pairing:
    """The product of two tensors, summed over the labels that `output` lacks.

    Every label is in at least two of the three. If only one tensor has rows, it is the left.
    """

    def __init__(self, left: Labels, right: Labels, output: Labels, sizes: Sequence[int]) -> None:
        self.labels, self.sizes = (left, right, output), sizes
        batch, left_only, right_only = _roles(left, right, output)
        summed = tuple(label for label in left if label not in output)
        self.num_units, self.num_terms = self._size(output), self._size(summed)
        self._left = self._regrouping(left, batch, left_only, summed)
        self._right = self._regrouping(right, batch, summed, right_only)
        self._grouped = (self._size(batch), self._size(left_only), self._size(right_only))
        self._result = self._regrouping(batch + left_only + right_only, output)
        self._is_transposed = output == batch + right_only + left_only and bool(self._result[1])
        self._spreads = [
            self._regrouping(labels, *((label,) * (label in labels) for label in output))
            for labels in (left, right)
        ]
        # The two commonest kinds need no regrouping, whose views cost more than a small product.
        self._is_aligned = left == right == output
        self._is_vector_times_matrix = left == summed and output == right_only and bool(summed)
        # Vectors that lie across the memory would have to be copied before BLAS could read them.
        self._sum_in_place = None
        if batch and not right_only and left[: len(batch)] != batch:
            spread = self._regrouping(right, *((label,) * (label in right) for label in left))
            axes = [2 + left.index(label) for label in summed]
            kept = tuple(label for label in left if label in output)
            self._sum_in_place = spread, axes, self._regrouping(kept, output)

    @functools.cached_property
    def adjoints(self) -> tuple["Pairing", "Pairing"]:
        """The pairings of the output's adjoint with the right and left operands."""
        left, right, output = self.labels
        return Pairing(output, right, left, self.sizes), Pairing(output, left, right, self.sizes)

    def broadcast(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        """Return views whose elementwise product is the result, when no label is summed."""
        return _regroup(a, *self._spreads[0]), _regroup(b, *self._spreads[1])

    def matrices(self, a: Tensor, b: Tensor, sum_rows: bool) -> tuple[Tensor, Tensor]:
        """Return the operands of the one batched matrix product that does the work."""
        (batch, m, n), k = self._grouped, self.num_terms
        rows = a.shape[1]
        if sum_rows:
            a = _regroup(a, *self._left).permute(0, 2, 3, 1, 4).reshape(-1, m, rows * k)
            return a, _regroup(b, *self._right).transpose(1, 2).reshape(-1, rows * k, n)
        if b.shape[1] == 1 and batch > 1:
            a = _regroup(a, *self._left).transpose(1, 2).reshape(-1, rows * m, k)
        else:
            a = _reorder(a, *self._left[:2]).reshape(-1, rows * m if b.shape[1] == 1 else m, k)
        return a, _reorder(b, *self._right[:2]).reshape(-1, k, n)

    def restore(self, product: Tensor, folds: int, shared_right: bool) -> Tensor:
        """Return the product of `matrices` as (fold, row, unit)."""
        batch, m, n = self._grouped
        if shared_right and batch > 1:
            product = product.reshape(folds, batch, -1, m * n).transpose(1, 2)
        product = product.reshape(folds, -1, self.num_units)
        return product if self._result[1] is None else _regroup(product, *self._result)

    def __call__(self, a: Tensor, b: Tensor, sum_rows: bool = False) -> Tensor:
        folds = a.shape[0]
        if self._is_aligned and not sum_rows:
            return a * b
        if self._is_vector_times_matrix and not sum_rows and b.shape[1] == 1:
            matrices = _reorder(b, *self._right[:2]).reshape(folds, self.num_terms, -1)
            return _bmm(a, matrices)
        if self.num_terms == 1 and not sum_rows:
            a, b = self.broadcast(a, b)
            if self._spreads[1][1] and b.numel() < a.shape[1] * folds * self.num_units:
                b = b.contiguous()  # or the product would take its order, and be copied
            return (a * b).reshape(folds, -1, self.num_units)
        if self._sum_in_place and not sum_rows:
            spread, axes, result = self._sum_in_place
            sums = (a.unflatten(2, self._left[0]) * _regroup(b, *spread).contiguous()).sum(axes)
            return _regroup(sums.flatten(2), *result)
        left, right = self.matrices(a, b, sum_rows)
        if self._is_transposed and (sum_rows or a.shape[1] == b.shape[1]):  # BLAS does it for free
            return _bmm(right.mT, left.mT).view(folds, -1, self.num_units)
        return self.restore(_bmm(left, right), folds, b.shape[1] == 1)

    def _size(self, labels: Labels) -> int:
        return math.prod(self.sizes[label] for label in labels)

    def _regrouping(self, labels: Labels, *groups: Labels) -> tuple[Labels, Labels | None, Labels]:
        order = tuple(label for group in groups for label in group)
        axes = None if order == labels else (0, 1, *(2 + labels.index(k) for k in order))
        return tuple(self.sizes[k] for k in labels), axes, tuple(map(self._size, groups))


def _bmm(a: Tensor, b: Tensor) -> Tensor:
    """Return `a.bmm(b)`. torch is several times faster with a vector as a plain row on the left."""
    if b.shape[2] == 1:
        return b[:, :, 0].unsqueeze(1).bmm(a.mT).view(a.shape[0], -1, 1)
    return (a[:, 0].unsqueeze(1) if a.stride(1) < a.shape[2] and a.shape[1] == 1 else a).bmm(b)


def _roles(left: Labels, right: Labels, kept: Labels) -> tuple[Labels, Labels, Labels]:
    return (
        tuple(label for label in left if label in right and label in kept),
        tuple(label for label in left if label not in right),
        tuple(label for label in right if label not in left),
    )


def _reorder(tensor: Tensor, shape: Labels, axes: Labels | None) -> Tensor:
    return tensor if axes is None else tensor.unflatten(2, shape).permute(axes)


def _regroup(tensor: Tensor, shape: Labels, axes: Labels | None, groups: Labels) -> Tensor:
    folds, rows, _ = tensor.shape
    return _reorder(tensor, shape, axes).reshape(folds, rows, *groups)


@functools.lru_cache(maxsize=4096)
def contraction_path(
    inputs: tuple[Labels, ...], output: Labels, sizes: Labels, has_rows: tuple[bool, ...]
) -> tuple[tuple[int, int, Pairing], ...]:
    """Return the steps (left, right, pairing) of an einsum of two or more operands.

    Operands are numbered in order, and each step's result takes the next number.
    opt_einsum chooses the order.
    """
    path = _path(inputs, output, sizes, has_rows, _NOMINAL_ROWS)
    largest = max(math.prod(sizes[k] for k in labels) for labels in (*inputs, output))
    if max(pairing.num_units for *_, pairing in path) > _MAX_GROWTH * largest and any(has_rows):
        # Work shared by all rows cannot be split to fit the budget, so it must not be large.
        return _path(inputs, output, sizes, has_rows, 2)
    return path


def _path(
    inputs: tuple[Labels, ...],
    output: Labels,
    sizes: Labels,
    has_rows: tuple[bool, ...],
    num_rows: int,
) -> tuple[tuple[int, int, Pairing], ...]:
    labels = [tuple(k for k in operand if sizes[k] > 1) for operand in inputs]
    output = tuple(k for k in output if sizes[k] > 1)
    rows, pending, steps = list(has_rows), list(range(len(inputs))), []
    for positions in _optimal_order(labels, output, (*sizes, num_rows), rows):
        group = [pending.pop(position) for position in sorted(positions, reverse=True)]
        while len(group) > 1:
            left, right = sorted((group.pop(), group.pop()), key=lambda k: not rows[k])
            kept = (*output, *(label for k in pending + group for label in labels[k]))
            natural = sum(_roles(labels[left], labels[right], kept), ())
            if not pending and not group:
                natural = output
            elif set(labels[left]) <= set(natural):
                # An elementwise product is fastest with its longest axis innermost.
                natural = tuple(sorted(natural, key=sizes.__getitem__))
            steps.append((left, right, Pairing(labels[left], labels[right], natural, sizes)))
            group.append(len(labels))
            labels.append(natural)
            rows.append(rows[left])
        pending += group
    return tuple(steps)


def _optimal_order(
    inputs: list[Labels], output: Labels, sizes: Labels, has_rows: list[bool]
) -> Sequence[Sequence[int]]:
    if len(inputs) == 2:
        return [(0, 1)]
    row = len(sizes) - 1
    terms = [
        (row,) * rows + labels
        for labels, rows in zip([*inputs, output], [*has_rows, any(has_rows)], strict=True)
    ]
    *subscripts, result = ("".join(map(opt_einsum.get_symbol, term)) for term in terms)
    shapes = [[sizes[label] for label in term] for term in terms[:-1]]
    # By operations alone, a large elementwise product can look as good as a matrix product.
    strategy = opt_einsum.DynamicProgramming(minimize="combo", search_outer=True)
    strategy = strategy if len(inputs) <= _MAX_EXHAUSTIVE else "auto"
    equation = f"{','.join(subscripts)}->{result}"
    return opt_einsum.contract_path(equation, *shapes, shapes=True, optimize=strategy)[0]
