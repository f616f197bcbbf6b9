"""Cosines and sines."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from tn2circ.arrays import ArrayLike, as_finite
from tn2circ.leaves.base import Leaf, Start
from tn2circ.leaves.basis import Basis, BasisLeaf, as_domain

# Over half a turn, a cosine differs from a polynomial of this degree by less than 1e-17.
_DEGREE = 18
_MAX_TURNS = 2**16


@dataclass(frozen=True)
class Waves(Basis):
    name = "Fourier"

    num_periods: float  # in the domain
    has_constant: bool

    @property
    def num_turns(self) -> float:
        """How often the fastest function goes round in the domain."""
        return (self.num_units - self.has_constant + 1) // 2 * self.num_periods

    @property
    def degree(self) -> int:
        return _DEGREE

    @property
    def num_pieces(self) -> int:
        return max(1, math.ceil(2 * self.num_turns))

    @property
    def is_non_negative(self) -> bool:
        return self.num_turns <= 0.25

    def checked(self, variable: int = 0) -> Self:
        if not 0 < self.num_periods * self.num_units <= _MAX_TURNS:
            least = (self.domain[1] - self.domain[0]) * self.num_units / _MAX_TURNS
            raise ValueError(
                f"Variable {variable} has {self.num_periods:g} periods in its domain. Make the "
                f"period positive, and at least {least:g}."
            )
        return super().checked(variable)

    def values(self, t: Tensor) -> Tensor:
        first = 2 - self.has_constant
        numbers = torch.arange(first, first + self.num_units, dtype=t.dtype, device=t.device)
        angles = t[..., None] * (numbers // 2 * (2 * math.pi * self.num_periods))
        is_sine = (numbers % 2 == 1) & (numbers > 1)
        return angles.sin().where(is_sine, angles.cos())


class Fourier(BasisLeaf, name="fourier"):
    """1, cos a, sin a, cos 2a, sin 2a, ..., with a = 2 pi (x - low) / period, on `domain`.

    Two functions, without the constant and with a period of four times the domain's
    length, are the usual feature map (cos(pi x / 2), sin(pi x / 2)).

    Args:
        values: the number of functions, or coefficients (function, unit).
        period: the domain's length by default.
        constant: whether the first function is 1.
    """

    def __init__(
        self,
        variable: int,
        values: ArrayLike,
        domain: ArrayLike = None,
        *,
        period: float | None = None,
        constant: bool = True,
    ) -> None:
        super().__init__(variable, values)
        low, high = as_domain(domain, variable)
        period = high - low if period is None else as_finite(period, "period")
        count = (high - low) / period if period else math.inf
        self.family = Waves(self.num_states, (low, high), count, bool(constant)).checked(variable)

    @classmethod
    def random(cls, variable: int, start: Start) -> tuple[Leaf, Tensor, Tensor]:
        count = start.num_states or 9
        # Cosines and sines come in pairs, so an even number leaves no place for the constant.
        # Only on a quarter of a period or less can they do without it.
        low, high = as_domain(start.domain, variable)
        has_constant = count % 2 == 1 or (start.period or 0) < 4 * (high - low)
        leaf = cls(variable, count, start.domain, period=start.period, constant=has_constant)
        mean = (torch.arange(count) < 2 - has_constant).float()
        return leaf, mean, torch.full((count,), count**-0.5)
