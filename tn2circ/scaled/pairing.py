"""Pairwise products of tensors of shape (fold, row, unit).

The unit axis is flat, and labels say how to unflatten it. A tensor that all
rows share has a row axis of size 1.
"""

import functools
import math
from collections.abc import Callable

from torch import Tensor

Labels = tuple[int, ...]

_ROW = -1  # the label of the rows


class Pairing:
    """The product of two tensors, summed over the labels that `output` lacks.

    Every label is in at least two of the three. If only one tensor has rows, it is the left.
    """

    def __init__(self, left: Labels, right: Labels, output: Labels, sizes: Labels) -> None:
        self.labels, self.sizes = (left, right, output), sizes
        batch, left_only, right_only = roles(left, right, output)
        summed = tuple(label for label in left if label not in output)
        self.num_units, self.num_terms = self._size(output), self._size(summed)
        self._groups = batch, left_only, summed, right_only
        self._m, self._n = self._size(left_only), self._size(right_only)
        grouped = batch + left_only + right_only
        self._is_transposed = grouped != output == batch + right_only + left_only
        # The two commonest kinds need no regrouping, whose views cost more than a small product.
        self._is_aligned = left == right == output
        self._is_vector_times_matrix = left == summed and output == right_only and bool(summed)
        # Vectors that lie across the memory would have to be copied before BLAS could read them.
        self._sums_in_place = bool(batch) and not right_only and left[: len(batch)] != batch

    @functools.cached_property
    def adjoints(self) -> tuple["Pairing", "Pairing"]:
        """The pairings of the output's adjoint with the right and left operands."""
        left, right, output = self.labels
        return Pairing(output, right, left, self.sizes), Pairing(output, left, right, self.sizes)

    def broadcast(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        """Return views whose elementwise product is the result, when no label is summed."""
        left, right, output = self.labels
        return self._spread(a, left, output), self._spread(b, right, output)

    def matrices(self, a: Tensor, b: Tensor, sum_rows: bool) -> tuple[Tensor, Tensor]:
        """Return the operands of the one batched matrix product that does the work."""
        m, k, n, rows = self._m, self.num_terms, self._n, a.shape[1]
        if sum_rows:
            left, right = self._orders["sum"]
            return left(a).reshape(-1, m, rows * k), right(b).reshape(-1, rows * k, n)
        is_shared = rows > 1 == b.shape[1]
        left, right = self._orders["shared" if is_shared else "own"]
        return left(a).reshape(-1, rows * m if is_shared else m, k), right(b).reshape(-1, k, n)

    def restore(self, product: Tensor, folds: int, shared_right: bool) -> Tensor:
        """Return the product of `matrices` as (fold, row, unit)."""
        shape, axes = self._results[shared_right and product.shape[1] > self._m]
        product = product if axes is None else product.reshape(folds, *shape).permute(axes)
        return product.reshape(folds, -1, self.num_units)

    def __call__(self, a: Tensor, b: Tensor, sum_rows: bool = False) -> Tensor:
        if not sum_rows and (product := self._without_regrouping(a, b)) is not None:
            return product
        folds, (first, second) = a.shape[0], self.matrices(a, b, sum_rows)
        if self._is_transposed and (sum_rows or a.shape[1] == b.shape[1]):  # BLAS does it for free
            return _bmm(second.mT, first.mT).view(folds, -1, self.num_units)
        return self.restore(_bmm(first, second), folds, b.shape[1] == 1)

    def _without_regrouping(self, a: Tensor, b: Tensor) -> Tensor | None:
        folds, (left, right, output) = a.shape[0], self.labels
        if self._is_aligned:
            return a * b
        if self._is_vector_times_matrix and b.shape[1] == 1:
            return _bmm(a, self._orders["own"][1](b).reshape(folds, self.num_terms, -1))
        if self.num_terms == 1:
            a, b = self.broadcast(a, b)
            if b.numel() < a.shape[1] * folds * self.num_units:
                b = b.contiguous()  # or the product would take its order, and be copied
            return (a * b).reshape(folds, -1, self.num_units)
        if not self._sums_in_place:
            return None
        terms = self._spread(a, left, left) * self._spread(b, right, left).contiguous()
        sums = terms.sum([2 + left.index(label) for label in self._groups[2]])
        kept = tuple([label for label in left if label in output])
        return self._spread(sums.flatten(2), kept, output).flatten(2)

    @functools.cached_property
    def _orders(self) -> dict[str, list[Callable[[Tensor], Tensor]]]:
        """What puts each operand's axes in the order of its matrices, for each role of the rows."""
        (batch, m, k, n), row = self._groups, (_ROW,)
        orders = {
            "own": (row + batch + m + k, row + batch + k + n),
            "shared": (batch + row + m + k, row + batch + k + n),
            "sum": (batch + m + row + k, batch + row + k + n),
        }
        return {
            role: [
                functools.partial(_permute, *_permutation(row + labels, order, self.sizes))
                for labels, order in zip(self.labels, pair, strict=False)
            ]
            for role, pair in orders.items()
        }

    @functools.cached_property
    def _results(self) -> list[tuple[Labels, Labels | None]]:
        """How to reorder a product whose rows come first, and one where they follow the batch."""
        (batch, m, _, n), row = self._groups, (_ROW,)
        sources = row + batch + m + n, batch + row + m + n
        return [_permutation(source, row + self.labels[2], self.sizes) for source in sources]

    def _spread(self, tensor: Tensor, labels: Labels, target: Labels) -> Tensor:
        """Return a view with an axis for each label of `target`, of size 1 where it has none."""
        shape, axes = _spreading(labels, target, self.sizes)
        tensor = tensor.reshape(*tensor.shape[:2], *shape)
        return tensor if axes is None else tensor.permute(axes)

    def _size(self, labels: Labels) -> int:
        return math.prod(self.sizes[label] for label in labels)


def _bmm(a: Tensor, b: Tensor) -> Tensor:
    """Return `a.bmm(b)`. torch is several times faster with a vector as a plain row on the left."""
    if b.shape[2] == 1:
        return b[:, :, 0].unsqueeze(1).bmm(a.mT).view(a.shape[0], -1, 1)
    return (a[:, 0].unsqueeze(1) if a.stride(1) < a.shape[2] and a.shape[1] == 1 else a).bmm(b)


def roles(left: Labels, right: Labels, kept: Labels) -> tuple[Labels, Labels, Labels]:
    """Return the kept labels that both operands have, and those of each alone."""
    return (
        tuple(label for label in left if label in right and label in kept),
        tuple(label for label in left if label not in right),
        tuple(label for label in right if label not in left),
    )


def _permutation(labels: Labels, order: Labels, sizes: Labels) -> tuple[Labels, Labels | None]:
    """Return the shape and the permutation, after a first axis, that put `labels` in `order`."""
    axes = None if order == labels else (0, *(1 + labels.index(label) for label in order))
    return tuple([-1 if label == _ROW else sizes[label] for label in labels]), axes


def _permute(shape: Labels, axes: Labels | None, tensor: Tensor) -> Tensor:
    return tensor if axes is None else tensor.reshape(tensor.shape[0], *shape).permute(axes)


@functools.lru_cache(maxsize=4096)
def _spreading(labels: Labels, target: Labels, sizes: Labels) -> tuple[Labels, Labels | None]:
    own = [label for label in target if label in labels]
    if tuple(own) == labels:
        return tuple([sizes[label] if label in labels else 1 for label in target]), None
    padded = (*labels, *(label for label in target if label not in labels))
    shape = tuple([sizes[label] if label in labels else 1 for label in padded])
    return shape, (0, 1, *(2 + padded.index(label) for label in target))
