"""Labelled tensors, as which a circuit is read, and from which each format takes its own."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tn2circ.engine.regions import Region
from tn2circ.graph.nodes import long_labels
from tn2circ.limits import check_size
from tn2circ.scaled import Labels, Numbers, UnitScaled, einsum, lift
from tn2circ.scaled.floats import LN2
from tn2circ.scaled.tensors import centre, lower


@dataclass
class Wiring:
    """The tensors of a circuit as it is now, each with a label for each axis.

    A label may be on any number of tensors. Those of `legs`, `hidden` and `output` stay open.

    Attributes:
        legs: the label of each variable, in order.
        children: for each tensor, the first and last site under each of its inputs.
        parents: for each tensor, the next one towards the output, if any.
    """

    dtype: torch.dtype
    device: torch.device
    log_scale: float
    regions: list[Region]
    tensors: list[tuple[Numbers, Labels]] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    legs: list[int] = field(default_factory=list)
    hidden: list[int] = field(default_factory=list)
    children: list[list[tuple[int, int, int]]] = field(default_factory=list)
    parents: list[int | None] = field(default_factory=list)
    output: int = 0

    @property
    def shape(self) -> list[int]:
        return [self.sizes[leg] for leg in self.legs]

    def new_label(self, size: int) -> int:
        self.sizes.append(size)
        return len(self.sizes) - 1

    def long(self, labels: Iterable[int]) -> Labels:
        return long_labels(labels, self.sizes)

    def plain(self, numbers: Numbers) -> Tensor:
        """Return a tensor of the circuit's dtype, and move any scale beyond that to `log_scale`."""
        if isinstance(numbers, UnitScaled) and not numbers.fits(self.dtype):
            numbers, exponent = centre(numbers)
            self.log_scale += exponent * LN2
        return lower(numbers, self.dtype)

    def identity(self, size: int) -> Tensor:
        check_size("An identity factor", [size, size], self.dtype.itemsize)
        return torch.eye(size, dtype=self.dtype, device=self.device)

    def contract(self, tensors: list[tuple[Numbers, Labels]], output: Labels) -> Numbers:
        """Return the contraction of some tensors as a flat vector."""
        # Numbering labels afresh lets all sites of one shape share a path.
        local = {k: n for n, k in enumerate(dict.fromkeys(k for _, axes in tensors for k in axes))}
        operands = [(tensor, tuple([local[k] for k in axes])) for tensor, axes in tensors]
        return einsum(
            operands, tuple([local[k] for k in output]), tuple([self.sizes[k] for k in local])
        )

    def enumerate(self, labels: list[int]) -> dict[int, Tensor]:
        """Return each label's value in every joint assignment, the first varying slowest."""
        place = math.prod(self.sizes[label] for label in labels)
        terms, values = torch.arange(place, device=self.device), {}
        for label in labels:
            place //= self.sizes[label]
            values[label] = terms // place % self.sizes[label]
        return values

    def entries(self, tensor: Numbers, labels: Labels, values: dict[int, Tensor]) -> Numbers:
        """Return a tensor's entries where its labels have these values, which broadcast."""
        index = torch.zeros((), dtype=torch.long, device=self.device)
        for label in labels:
            index = index * self.sizes[label] + (values[label] if self.sizes[label] > 1 else 0)
        return tensor.reshape(-1)[index]

    def product(self, parts: list[Numbers], shape: tuple[int, ...]) -> Numbers:
        """Return the elementwise product of broadcast parts; 1 if there is none."""
        total = parts[0] if parts else torch.ones((), dtype=self.dtype, device=self.device)
        for part in parts[1:]:
            total = lift(total) * lift(part)
        if isinstance(total, UnitScaled):
            return total.move(lambda tensor: tensor.expand(shape))
        return total.expand(shape)
