"""B-splines."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from tn2circ.arrays import ArrayLike, as_count
from tn2circ.leaves.base import Leaf, Start
from tn2circ.leaves.basis import Basis, BasisLeaf, as_domain


@dataclass(frozen=True)
class BSplines(Basis):
    name = "Spline"

    degree: int

    @property
    def num_pieces(self) -> int:
        return self.num_units - self.degree

    def checked(self, variable: int = 0) -> Self:
        if not 0 <= self.degree < self.num_units:
            raise ValueError(
                f"Variable {variable} has {self.num_units} B-splines, but degree {self.degree} "
                f"needs at least {self.degree + 1}. Use more of them, or a lower degree."
            )
        return super().checked(variable)

    def values(self, t: Tensor) -> Tensor:
        # The Cox-de Boor recursion over the functions that are non-zero on each point's piece.
        position, order = t * self.num_pieces, self.degree + 1
        piece = position.detach().floor().clamp(max=self.num_pieces - 1)
        knots = {k: (piece + k).clamp(0, self.num_pieces) for k in range(1 - self.degree, order)}
        local = [torch.ones_like(t)]
        for degree in range(1, order):
            raised = [torch.zeros_like(t)]
            for k, value in enumerate(local, 1):
                left, right = knots[k - degree], knots[k]
                share = value / (right - left)
                raised[-1:] = raised[-1] + (right - position) * share, (position - left) * share
            local = raised
        index = piece.long()[..., None] + torch.arange(order, device=t.device)
        return t.new_zeros(*t.shape, self.num_units).scatter_(-1, index, torch.stack(local, -1))


class Spline(BasisLeaf, name="spline"):
    """B-splines on evenly spaced knots, clamped at the ends of `domain`, where they sum to 1.

    Args:
        values: the number of B-splines, or coefficients (B-spline, unit).
        degree: 3 by default, or less if there are too few B-splines for that.
    """

    def __init__(
        self,
        variable: int,
        values: ArrayLike,
        domain: ArrayLike = None,
        *,
        degree: int | None = None,
    ) -> None:
        super().__init__(variable, values)
        count = self.num_states
        degree = min(3, count - 1) if degree is None else as_count(degree, "degree", minimum=0)
        self.family = BSplines(count, as_domain(domain, variable), degree).checked(variable)

    @classmethod
    def random(cls, variable: int, start: Start) -> tuple[Leaf, Tensor, Tensor]:
        leaf = cls(variable, start.num_states or 16, start.domain)
        return leaf, torch.ones(leaf.num_units), torch.ones(leaf.num_units)
