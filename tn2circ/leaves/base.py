"""What every leaf has, and what a continuous family must provide."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from torch import Tensor
from torch.distributions import Distribution

from tn2circ.arrays import as_count
from tn2circ.layers import Array, Layer


class Leaf(Layer):
    """A layer of functions of `variable`."""

    def __init__(self, variable: int, num_units: int) -> None:
        self.variable = as_count(variable, "A leaf's variable", minimum=0)
        self.num_units = num_units

    def __repr__(self) -> str:
        return f"{type(self).__name__}(variable={self.variable}, units={self.num_units})"


class ContinuousLeaf(Leaf, ABC):
    """A family of positive functions of a real variable, with real parameters.

    Its methods serve many leaves at once: each parameter is (fold, 1, size).
    """

    parameters: tuple[Array, ...]

    @staticmethod
    @abstractmethod
    def log_values(x: Tensor, parameters: Sequence[Tensor]) -> Tensor:
        """Return the logarithm of each unit at `x`, (fold, row, 1), as (fold, row, unit)."""

    @staticmethod
    @abstractmethod
    def product(members: Sequence[Sequence[Tensor]]) -> tuple[Tensor, Distribution]:
        """Return the log of the integral of a product of members, and that product normalised.

        The members' parameters broadcast against each other, and so do the results.
        The distribution has `cdf`, `icdf`, `log_prob`, `mean` and `variance`.
        """

    @staticmethod
    @abstractmethod
    def log_interval(product: Distribution, low: Tensor, high: Tensor) -> Tensor:
        """Return the log of a product's probability of an interval, also far out in a tail."""
