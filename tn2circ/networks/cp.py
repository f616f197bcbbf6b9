"""CP (canonical polyadic) decompositions."""

import functools
import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from tn2circ.arrays import ArrayLike, check_axes, is_sequence, own_parameters
from tn2circ.limits import check_size
from tn2circ.networks.dense import as_list, check_dense, contract, middle_of


class CP:
    """T[x] = sum over r of weights[r] * factors[0][x[0], r] * ... * factors[n - 1][x[n - 1], r].

    Args:
        factors: n arrays of shape (state, rank).
        weights: (rank,); ones by default.
    """

    def __init__(self, factors: Iterable[ArrayLike], weights: ArrayLike = None) -> None:
        factors = as_list(factors, "factors")
        if not is_sequence(factors[0]):
            raise ValueError(
                "factors holds numbers. Pass a list of matrices, and then any weights."
            )
        names = [f"Factor {mode}" for mode in range(len(factors))]
        given = [] if weights is None else [weights]
        arrays = own_parameters(factors + given, names + ["weights"] * len(given))
        self.factors = arrays[: len(factors)]
        for factor, name in zip(self.factors, names, strict=True):
            check_axes(factor, name, "state", "rank")
            if factor.shape[1] != self.rank:
                raise ValueError(
                    f"{name} has rank {factor.shape[1]}, but factor 0 has rank {self.rank}. "
                    "Give all factors the shape (state, rank), with one rank."
                )
        self.weights = arrays[-1] if given else arrays[0].new_ones(self.rank)
        if self.weights.shape != (self.rank,):
            raise ValueError(
                f"weights has shape {tuple(self.weights.shape)}, but the factors have rank "
                f"{self.rank}. Give one weight for each rank-one term."
            )

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of states of each variable."""
        return tuple(len(factor) for factor in self.factors)

    @property
    def rank(self) -> int:
        """The number of rank-one terms."""
        return self.factors[0].shape[1]

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that all its arrays share."""
        return self.weights.dtype

    def dense(self) -> Tensor:
        """Return the whole tensor."""
        check_dense("The dense tensor of this CP decomposition", self.shape, self.dtype)
        middle = middle_of(self.shape)
        size = max(math.prod(self.shape[:middle]), math.prod(self.shape[middle:]))
        check_size("Half of that tensor for each rank", [size, self.rank], self.dtype.itemsize)

        def khatri_rao(a: Any, b: Any) -> Any:
            return (a[:, None] * b[None]).reshape(-1, self.rank)

        def formula(arrays: list[Any]) -> Any:
            *factors, weights, ones = arrays
            left = functools.reduce(khatri_rao, factors[:middle], weights[None])
            right = functools.reduce(khatri_rao, factors[middle:], ones[None])
            return left[None] @ right[None].mT

        arrays = [*self.factors, self.weights, torch.ones_like(self.weights)]
        return contract(formula, arrays).reshape(self.shape)

    def __repr__(self) -> str:
        return (
            f"CP(modes={len(self.factors)}, max_states={max(self.shape)}, rank={self.rank}, "
            f"dtype={self.dtype})"
        )
