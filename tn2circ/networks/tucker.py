"""Tucker decompositions."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from tn2circ.arrays import ArrayLike, as_count, check_axes, own_parameters
from tn2circ.networks.dense import as_list, check_dense, contract


class Tucker:
    """The core, with each axis in `modes` multiplied by its factor.

    Args:
        factors: arrays of shape (state, rank), applied without conjugation.
        modes: the axis of the core that each factor belongs to; by default, all in order.
            On any other axis the core's index is the state.
    """

    def __init__(
        self, core: ArrayLike, factors: Iterable[ArrayLike], *, modes: Iterable[int] | None = None
    ) -> None:
        factors = as_list(factors, "factors", allows_empty=True)
        names = [f"Factor {position}" for position in range(len(factors))]
        self.core, *self.factors = own_parameters([core, *factors], ["The core", *names])
        num_axes = self.core.ndim
        check_axes(self.core, "The core", *(f"rank {mode}" for mode in range(max(1, num_axes))))
        listed = range(num_axes) if modes is None else as_list(modes, "modes", allows_empty=True)
        self.modes = tuple(as_count(mode, "Each mode", minimum=0) for mode in listed)
        if len(self.modes) != len(factors):
            raise ValueError(
                f"There are {len(factors)} factors for {len(self.modes)} modes. Give one factor "
                "for each axis of the core, or say which axes have one with `modes=`."
            )
        if len(set(self.modes)) < len(self.modes) or max(self.modes, default=0) >= num_axes:
            raise ValueError(
                f"modes is {self.modes}. Give distinct axes of the core, from 0 to {num_axes - 1}."
            )
        for factor, name, mode in zip(self.factors, names, self.modes, strict=True):
            check_axes(factor, name, "state", "rank")
            if factor.shape[1] != self.core.shape[mode]:
                raise ValueError(
                    f"{name} has rank {factor.shape[1]}, but axis {mode} of the core has size "
                    f"{self.core.shape[mode]}. Give it the shape (state, {self.core.shape[mode]})."
                )

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of states of each variable."""
        states = {mode: len(factor) for mode, factor in zip(self.modes, self.factors, strict=True)}
        return tuple(states.get(mode, rank) for mode, rank in enumerate(self.ranks))

    @property
    def ranks(self) -> tuple[int, ...]:
        """The shape of the core."""
        return tuple(self.core.shape)

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that all its arrays share."""
        return self.core.dtype

    def dense(self) -> Tensor:
        """Return the whole tensor."""
        check_dense("The dense tensor of this Tucker decomposition", self.shape, self.dtype)

        def formula(arrays: list[Any]) -> Any:
            # Each product moves its axis from the front to the back, and so needs no copy.
            (tensor, *factors), sizes, front = arrays, list(self.ranks), 0

            def turned(mode: int) -> Any:
                passed = sizes[front:mode] if front <= mode else sizes[front:] + sizes[:mode]
                return tensor.reshape(math.prod(passed), -1).mT

            # Factors that shrink the tensor go first.
            pairs = zip(self.modes, factors, strict=True)
            for mode, factor in sorted(pairs, key=lambda p: (p[1].shape[0] > p[1].shape[1], p[0])):
                tensor = turned(mode).reshape(1, sizes[mode], -1).mT @ factor[None].mT
                sizes[mode], front = factor.shape[0], mode + 1
            return turned(0)

        return contract(formula, [self.core, *self.factors]).reshape(self.shape)

    def __repr__(self) -> str:
        return f"Tucker(shape={self.shape}, ranks={self.ranks}, dtype={self.dtype})"
