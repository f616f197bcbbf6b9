"""The nodes of a sweep that draw a variable, and those that read what was drawn."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tn2circ.engine.sampling.continuous import draw_sums, integrand_of
from tn2circ.engine.sampling.draws import quantile
from tn2circ.engine.simplify import EachRow, Effect
from tn2circ.engine.steps import Run, Value
from tn2circ.graph.nodes import Node
from tn2circ.leaves.base import Family
from tn2circ.scaled import UnitScaled
from tn2circ.scaled.per_unit import finite

Leaf = tuple[tuple[Family, ...], tuple[Node, ...]]  # and the nodes of their parameters


class _Draws(NamedTuple):
    """What a run has drawn so far, (variable, row), and the plan's output."""

    points: Tensor
    is_doubtful: Tensor

    @classmethod
    def of(cls, run: Run, width: int) -> "_Draws":
        if cls not in run.notes:
            is_doubtful = run.x.new_zeros(len(run.x), dtype=torch.bool)
            points = run.x[:, :width].T.clone(memory_format=torch.contiguous_format)
            run.notes[cls] = cls(points, is_doubtful)
        return run.notes[cls]

    def weights(self, value: Value) -> tuple[Tensor, Tensor]:
        """Return real weights (row or 1, unit), and their exponent."""
        mantissa, exponent, is_doubtful = value.to_weights()
        self.is_doubtful.logical_or_(is_doubtful[0, :, 0])
        return mantissa[0].real, exponent[0]

    def to_units(self) -> tuple[UnitScaled, Tensor]:
        points = self.points.T[None]
        return UnitScaled(points, torch.zeros_like(points)), self.is_doubtful


@dataclass(eq=False)
class DrawState(Effect):
    """The indicators of a state that is drawn by the input's masses."""

    variable: int
    width: int
    num_units: int

    def compute(self, run: Run, inputs: list[Value]) -> Value:
        draws = _Draws.of(run, self.width)
        masses = draws.weights(inputs[0])[0].clamp(min=0)
        states = quantile(masses, run.x[:, self.variable - self.width])
        draws.points[self.variable] = states.double().where(masses.amax(1) > 0, math.nan)
        bits = run.x.new_zeros(len(states), self.num_units, dtype=run.tier.dtype)
        return run.tier.numbers.of_bits(bits.scatter_(1, states[:, None], 1)[None])


@dataclass(eq=False)
class DrawPoint(Effect):
    """It draws from the sum of some leaves' units, which the inputs weigh, and has the value 1."""

    variable: int
    width: int
    leaves: list[Leaf]

    def compute(self, run: Run, inputs: list[Value]) -> Value:
        draws = _Draws.of(run, self.width)
        parts = [draws.weights(value) for value in inputs]
        top = finite(functools.reduce(torch.maximum, [exponent for _, exponent in parts]))
        points = draws.points[self.variable]
        rows = points.isnan().nonzero()[:, 0]
        weights = [(w * (e - top).exp2()).expand(len(points), -1)[rows] for w, e in parts]
        integrands = [integrand_of(*leaf, run.snapshot) for leaf in self.leaves]
        points[rows] = draw_sums(integrands, weights, run.x[rows, self.variable - self.width])
        return EachRow().compute(run, [])


@dataclass(eq=False)
class AtPoint(Effect):
    """A leaf's functions at the point that its input drew."""

    variable: int
    leaf: Leaf

    def __post_init__(self) -> None:
        self.num_units = self.leaf[0][0].num_units

    def compute(self, run: Run, inputs: list[Value]) -> Value:
        integrand, numbers = integrand_of(*self.leaf, run.snapshot), run.tier.numbers
        values = integrand.at(run.notes[_Draws].points[self.variable].nan_to_num()[None, :, None])
        convert = numbers.of_log if integrand.is_log else numbers.of_parameters
        return convert(values, run.tier.dtype)


@dataclass(eq=False)
class Collect(Effect):
    num_units: int

    def compute(self, run: Run, inputs: list[Value]) -> _Draws:
        return run.notes[_Draws]
