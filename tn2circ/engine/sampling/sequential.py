"""Samples of any mass under any evidence, one variable at a time.

The sweep over the variables is a graph like any other, in which each draw is a node. So it is
planned, folded, split into chunks and redone where doubtful by the engine. The random levels are
further columns of x, so that a row that is redone is still the same draw.
"""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tn2circ.engine import passes
from tn2circ.engine.plan import Plan
from tn2circ.engine.sampling.continuous import draw_sums, integrand_of, open_uniform
from tn2circ.engine.sampling.draws import quantile
from tn2circ.engine.sampling.observations import Observations
from tn2circ.engine.schedule import nominal_rows
from tn2circ.engine.simplify import EachRow, Effect
from tn2circ.engine.steps import Run, Value
from tn2circ.engine.store import Snapshot
from tn2circ.graph.expressions import Marginal
from tn2circ.graph.narrowing import MAX_ALIKE, narrowed
from tn2circ.graph.nodes import (
    Density,
    Graph,
    Node,
    OneHot,
    Operand,
    append,
    einsum_node,
)
from tn2circ.graph.sweep import Pieces, Sweep, in_sweep_order
from tn2circ.leaves.base import Family
from tn2circ.limits import chunks
from tn2circ.scaled import UnitScaled
from tn2circ.scaled.per_unit import finite

_MANY_DRAWS = 16
_STEP_WORK = 2**17  # the multiply-adds that take as long as a call
_MAX_ATTEMPTS = 16

Leaf = tuple[tuple[Family, ...], tuple[Node, ...]]  # and the nodes of their parameters


class NoMassError(Exception):
    """The mass of a row's evidence, whose number it holds, turned out to be only rounding."""


def fill(
    samples: Tensor, given: Observations, snapshot: Snapshot, generator: torch.Generator | None
) -> None:
    """Complete `samples`, (draw, row, variable), by draws given each row's evidence."""
    pattern, (num_draws, num_rows, width) = given.pattern, samples.shape
    plan = _choose_plan(pattern, snapshot, num_draws, num_rows)
    row_bytes = 8 * (2 * given.x.shape[1] + 6 * width)
    for rows in chunks(num_rows, row_bytes, 1 if plan.shares_x else 2**16):
        x = given.x[rows].double()
        for draws in chunks(num_draws, row_bytes * len(x)):
            block = samples[draws, rows]
            points = _draw(plan, snapshot, x.repeat(len(block), 1), width, generator)
            for (row,) in points.isnan().any(1).nonzero()[:1].tolist():
                raise NoMassError(rows.start + row % len(x))
            block.copy_(points.view(block.shape))


def _choose_plan(pattern: Marginal, snapshot: Snapshot, num_draws: int, num_rows: int) -> Plan:
    """Each row of evidence gets a sweep of its own, if its draws then save more than that costs."""

    def plan(shares_x: bool, count: int) -> Plan:
        def make() -> Plan:
            forgets = bool(pattern.num_states) and not shares_x and size > nominal_rows(1)
            return Plan(_sweep(pattern, forgets), snapshot, size, shares_x=shares_x)

        size = nominal_rows(count)
        return pattern.memo((fill, snapshot.device, shares_x, size), make)

    if not pattern.num_states or num_draws < (_MANY_DRAWS if num_rows > 1 else 2):
        return plan(False, num_draws * num_rows)
    alone = plan(True, num_draws)
    is_worthwhile = num_draws * alone.num_operations[0] > _STEP_WORK * len(alone.steps)
    return alone if is_worthwhile or num_rows == 1 else plan(False, num_draws * num_rows)


def _draw(
    plan: Plan, snapshot: Snapshot, x: Tensor, width: int, generator: torch.Generator | None
) -> Tensor:
    points, rows = x[:, :width].clone(), torch.arange(len(x), device=x.device)
    # Rounding can lead a draw to a dead end, where no state has any mass. It then starts again.
    for _ in range(_MAX_ATTEMPTS):
        levels = open_uniform(len(rows) * width, x.device, generator).view(-1, width)
        drawn = passes.forward(plan, snapshot, torch.cat([x[rows], levels], 1), True).mantissa
        points[rows] = drawn
        if not len(rows := rows[drawn.isnan().any(1)]):
            break
    return points


def _sweep(pattern: Marginal, forgets: bool) -> Graph:
    variables = pattern.integrated | pattern.mixed
    # In a wide product, each input's adjoint would read all the others.
    graph = in_sweep_order(narrowed(pattern.mass_graph(), MAX_ALIKE), variables)
    sweep = Sweep(graph, pattern.apply_evidence(graph), variables, forgets)
    width = pattern.evidence.first
    add, draws = functools.partial(append, sweep.nodes), list[int]()

    def times(adjoint: int, value: int) -> int:
        operands = [Operand(adjoint, (0,)), Operand(value, (0,))]
        return add(einsum_node(operands, (0,), (sweep.nodes[value].op.num_units,)))

    def draw_state(leaves: list[int], adjoints: list[int]) -> list[Pieces]:
        op, _, variable = graph[leaves[0]]
        masses = times(sweep.total(adjoints), leaves[0])
        draws.append(add(Node(_DrawState(variable, width, op.num_units), (masses,))))
        sweep.indicators.add(draws[-1])
        return [[draws[-1]]] * len(leaves)

    def draw_point(leaves: list[int], adjoints: list[int]) -> list[Pieces]:
        weights, own, variable = [], [], graph[leaves[0]].index
        for leaf, adjoint in zip(leaves, adjoints, strict=True):
            op, inputs, _ = graph[leaf]
            integral = add(Node(Density(op.families, is_integrated=True), inputs))
            weights.append(times(adjoint, integral) if op.integrand.is_log else adjoint)
            own.append((op.families, tuple([graph[k] for k in inputs])))
        draws.append(add(Node(_DrawPoint(variable, width, own), tuple(weights))))
        value = functools.cache(lambda leaf: add(Node(_AtPoint(variable, leaf), (draws[-1],))))
        return [list(map(value, _members(*leaf))) for leaf in own]

    def draw(leaves: list[int], adjoints: list[int]) -> list[Pieces]:
        is_discrete = isinstance(graph[leaves[0]].op, OneHot)
        return (draw_state if is_discrete else draw_point)(leaves, adjoints)

    sweep.run(draw)
    return [*sweep.nodes, Node(_Collect(width), (draws[-1],))]


def _members(families: tuple[Family, ...], parameters: tuple[Node, ...]) -> list[Leaf]:
    remaining = iter(parameters)
    return [((f,), tuple([next(remaining) for _ in range(f.num_parameters)])) for f in families]


class _Draws(NamedTuple):
    """What a run has drawn so far, (variable, row), and the plan's output."""

    points: Tensor
    is_doubtful: Tensor

    @classmethod
    def of(cls, run: Run, width: int) -> "_Draws":
        if cls not in run.notes:
            is_doubtful = run.x.new_zeros(len(run.x), dtype=torch.bool)
            run.notes[cls] = cls(
                run.x[:, :width].T.clone(memory_format=torch.contiguous_format), is_doubtful
            )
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
class _DrawState(Effect):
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
class _DrawPoint(Effect):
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
class _AtPoint(Effect):
    """A leaf's functions at the point that its input drew."""

    variable: int
    leaf: Leaf

    def __post_init__(self) -> None:
        self.num_units = self.leaf[0][0].num_units

    def compute(self, run: Run, inputs: list[Value]) -> Value:
        integrand, numbers = integrand_of(*self.leaf, run.snapshot), run.tier.numbers
        values = integrand.at(run.notes[_Draws].points[self.variable].nan_to_num()[None, :, None])
        return (numbers.of_log if integrand.is_log else numbers.of_parameters)(
            values, run.tier.dtype
        )


@dataclass(eq=False)
class _Collect(Effect):
    num_units: int

    def compute(self, run: Run, inputs: list[Value]) -> _Draws:
        return run.notes[_Draws]
