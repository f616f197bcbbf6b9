"""What every leaf has, and what a family of leaves must provide."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from tn2circ.arrays import as_count, device_of, random_normal, upload
from tn2circ.layers import Array, Layer

# The leaves that `random_circuit` knows, by name. A subclass of Leaf joins with `name=`.
NAMED: dict[str, type["Leaf"]] = {}
# The families that a file may hold. A public subclass of Family joins by setting `name`.
FAMILIES: dict[str, type["Family"]] = {}


class Start(NamedTuple):
    """What a random leaf is asked for. None stands for the family's default."""

    num_units: int
    num_states: int | None
    domain: Any
    period: float | None
    is_monotone: bool
    dtype: torch.dtype
    generator: torch.Generator | None

    def states_of(self, variable: int) -> int:
        if self.num_states is None:
            raise ValueError(
                f"Discrete leaves, such as that of variable {variable}, need `num_states`: "
                "one number, or a list by variable."
            )
        return self.num_states

    def near(self, mean: Tensor, noise: Tensor | float) -> Tensor:
        """Return normal draws, folded to be positive in a monotone circuit."""
        values = random_normal(mean.shape, self.dtype, self.generator)
        values.mul_(torch.as_tensor(noise).to(values.device)).add_(mean.to(values.device))
        return values.abs_() if self.is_monotone else values

    def spread(self, count: int) -> Tensor:
        """Return a random point in each of `count` equal parts of (0, 1), in a random order."""
        like: Any = {"device": device_of(self.generator), "generator": self.generator}
        offsets = 0.25 + torch.rand(count, dtype=self.dtype.to_real(), **like) / 2
        return (torch.randperm(count, **like) + offsets) / count


class Leaf(Layer):
    """A layer of functions of `variable`.

    Attributes:
        values: a weight (function, unit) that combines the family's functions, or None.
    """

    values: Array | None = None

    def __init__(self, variable: int, num_units: int) -> None:
        self.variable = as_count(variable, "A leaf's variable", minimum=0)
        self.num_units = num_units

    def __init_subclass__(cls, name: str = "") -> None:
        if name:
            NAMED[name] = cls

    @classmethod
    def random(cls, variable: int, start: Start) -> tuple["Leaf", Tensor | None, Tensor | None]:
        """Return a leaf of the family's own functions, and how to combine them into a unit.

        That is the mean and the size of the noise of each one's coefficient. Both are None
        if the functions have parameters of their own, and so can serve as units.
        """
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"{type(self).__name__}(variable={self.variable}, units={self.num_units})"


@dataclass(frozen=True)
class Family(ABC):
    """The form of some functions of one variable, without their trainable parameters.

    Files hold its `name` and fields, so those never change. A field is an int, float, bool or
    str, or a tuple of those.
    """

    name: ClassVar[str]
    num_parameters: ClassVar[int] = 0
    integrand: ClassVar[type["Integrand"]]  # families that share one can be multiplied

    num_units: int

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls) and not cls.__name__.startswith("_"):
            FAMILIES[cls.name] = cls

    @property
    def is_non_negative(self) -> bool:
        return True

    def checked(self, variable: int = 0) -> Self:
        """Return the family, unless its fields, from a caller or a file, make no sense."""
        as_count(self.num_units, "num_units")
        return self

    def leaf(self, variable: int, arrays: Sequence[Tensor]) -> Leaf:
        """Return the leaf of these functions, given its parameters and then any `values`."""
        raise NotImplementedError


class Curve(NamedTuple):
    """A density for each row, not normalised, that lies between `low` and `high`."""

    mass: Tensor
    rounding: Tensor  # the size of the terms that make up the mass
    low: Tensor
    high: Tensor
    guess: Callable[[Tensor], Tensor]  # near the quantiles of these levels
    at: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]  # (rows, x) -> (CDF, density)


class Integrand(ABC):
    """The outer product of some families' functions of one real variable.

    It serves many variables at once. Each parameter is (fold, 1, size), points are
    (fold, row, 1), and results are (fold, row or 1, unit), or with `is_log` their logarithms.

    Args:
        parameters: those of each family in turn.
        constants: (fold, 1, count), the numbers that `standardise` split off.
        dtype: the model's, to which its data are rounded.
    """

    is_log: ClassVar[bool]

    def __init__(
        self,
        families: Sequence[Any],
        parameters: Sequence[Tensor],
        constants: Tensor,
        dtype: torch.dtype,
    ) -> None:
        self.families, self.parameters = tuple(families), parameters
        self.constants, self.dtype = constants, dtype

    @staticmethod
    def standardise(families: tuple[Any, ...]) -> tuple[tuple[Any, ...], tuple[float, ...]]:
        """Return a form that other variables may share, and the numbers that tell them apart."""
        return families, ()

    @classmethod
    def single(cls, families: tuple[Any, ...], parameters: Sequence[Tensor], like: Any) -> Self:
        """Return the float64 integrand of one variable, with the device and dtype of `like`."""
        families, constants = cls.standardise(families)
        numbers = upload([[constants]], like.device, torch.float64)
        return cls(families, [p.double().view(1, 1, -1) for p in parameters], numbers, like.dtype)

    @abstractmethod
    def at(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def integral(self, *ends: Tensor) -> Tensor:
        """Return the integral over everything, or from one end to the other."""

    @abstractmethod
    def moments(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return a centre, and the integrals times (x - centre) to the powers 0, 1 and 2.

        These are no logarithms: with `is_log`, they are relative to the integral.
        """

    @abstractmethod
    def curve(self, weights: Tensor) -> Curve:
        """Return the sums of one fold's units, normalised if `is_log`, by (row, unit) weights."""

    def log_products(self, x: Tensor, count: int) -> Tensor | None:
        """Return the sums of `at(x)` over each `count` folds in turn, if there is a faster way."""
        return None

    def quantiles(self, units: Tensor, levels: Tensor) -> Tensor | None:
        """Return the quantiles of single units of one fold, if there is a formula."""
        return None


class ContinuousLeaf(Leaf):
    """The functions of a `family`, with real `parameters`."""

    family: Family
    parameters: tuple[Array, ...] = ()


def outer(parts: Sequence[Tensor], is_log: bool = False) -> Tensor:
    """Return the Kronecker product along the last axis, of numbers or of their logarithms."""
    total, combine = parts[0], torch.add if is_log else torch.mul
    for part in parts[1:]:
        total = combine(total[..., None], part[..., None, :]).flatten(-2)
    return total
