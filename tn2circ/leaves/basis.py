"""Fixed functions on a bounded domain, which are 0 outside it."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from torch import Tensor

from tn2circ.arrays import ArrayLike, as_count, as_parameter, check_axes, is_sequence
from tn2circ.layers import Array
from tn2circ.leaves.base import NAMED, ContinuousLeaf, Family, Leaf
from tn2circ.leaves.quadrature import BasisProduct


@dataclass(frozen=True)
class Basis(Family):
    """Functions that are polynomials on each of `num_pieces` equal parts of `domain`.

    A subclass gives their `degree`, and its leaf has its `name` in lower case.
    """

    integrand = BasisProduct

    domain: tuple[float, float]

    @property
    def num_pieces(self) -> int:
        return 1

    if TYPE_CHECKING:  # a subclass has it as a property or a field

        @property
        def degree(self) -> int: ...

    def checked(self, variable: int = 0) -> Self:
        as_domain(self.domain, variable)
        return super().checked(variable)

    def leaf(self, variable: int, arrays: Sequence[Tensor]) -> Leaf:
        leaf: Any = object.__new__(NAMED[self.name.lower()])  # its options are in the family
        BasisLeaf.__init__(leaf, variable, arrays[0] if arrays else self.num_units)
        leaf.family = replace(self, num_units=leaf.num_states)
        return leaf

    @abstractmethod
    def values(self, t: Tensor) -> Tensor:
        """Return (..., unit), where t runs from 0 to 1 over the domain."""


class BasisLeaf(ContinuousLeaf):
    """The functions of a basis if `values` is their number, or else combinations of them."""

    family: Basis

    def __init__(self, variable: int, values: ArrayLike) -> None:
        name = f"The {type(self).__name__} of variable {variable}"
        if is_sequence(values):
            self.values = Array.of(values, name)
            check_axes(self.values.values, name, "basis function", "unit")
            self.num_states, num_units = self.values.values.shape
        else:
            self.num_states = num_units = as_count(values, "The number of basis functions")
        super().__init__(variable, num_units)


def as_domain(domain: ArrayLike, variable: int) -> tuple[float, float]:
    """Return a checked (low, high); None stands for (0, 1)."""
    ends = (0.0, 1.0) if domain is None else as_parameter(domain, "domain").tolist()
    if np.shape(ends) != (2,) or np.iscomplexobj(ends) or not 0 < ends[1] - ends[0] < math.inf:
        raise ValueError(
            f"The domain of variable {variable} is {ends}. "
            "Give a finite (low, high), with low < high."
        )
    return ends[0], ends[1]
