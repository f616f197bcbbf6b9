"""Leaves over a discrete variable, whose states count from 0."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from tn2circ.arrays import ArrayLike, as_count, check_axes
from tn2circ.layers import Array, Layer
from tn2circ.leaves.base import Family, Leaf, Start


class Indicator(Leaf):
    """One unit per state: 1 where the variable has that state, else 0. It has no parameters."""

    def __init__(self, variable: int, num_states: int) -> None:
        super().__init__(variable, as_count(num_states, "num_states"))


class Hidden(Layer):
    """The indicators of a hidden leg, which is summed after squaring and is no column of `x`."""

    def __init__(self, num_states: int) -> None:
        self.num_units = as_count(num_states, "num_states")


class Table(Leaf, name="table"):
    """Any functions of a discrete variable, given as `values` of shape (state, unit)."""

    def __init__(self, variable: int, values: ArrayLike) -> None:
        self.values = Array.of(values, f"The table of variable {variable}")
        check_axes(self.values.values, self.values.name, "state", "unit")
        self.num_states, num_units = self.values.values.shape
        super().__init__(variable, num_units)

    @classmethod
    def random(cls, variable: int, start: Start) -> tuple[Leaf, Tensor, Tensor]:
        count = start.states_of(variable)
        uniform = torch.full((count,), count**-0.5, dtype=torch.float64)
        return Indicator(variable, count), uniform, uniform


@dataclass(frozen=True)
class Formula(Family):
    """Positive functions of a discrete variable, whose table is computed from a few parameters."""

    num_states: int

    def checked(self, variable: int = 0) -> Self:
        as_count(self.num_states, "num_states")
        return super().checked(variable)

    @abstractmethod
    def log_table(self, parameters: Sequence[Tensor]) -> Tensor:
        """Return (fold, state, unit), given parameters (fold, 1, size)."""


class FormulaLeaf(Leaf):
    family: Formula
    parameters: tuple[Array, ...]
