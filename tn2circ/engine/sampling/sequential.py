"""Samples of any mass under any evidence, one variable at a time.

The sweep over the variables is a graph like any other, in which each draw is a node. So it is
planned, folded, split into chunks and redone where doubtful by the engine. The random levels are
further columns of x, so that a row that is redone is still the same draw.
"""

import functools

import torch
from torch import Tensor

from tn2circ.engine import passes
from tn2circ.engine.plan import Plan
from tn2circ.engine.sampling.continuous import open_uniform
from tn2circ.engine.sampling.effects import AtPoint, Collect, DrawPoint, DrawState, Leaf
from tn2circ.engine.sampling.observations import Observations
from tn2circ.engine.schedule import nominal_rows
from tn2circ.engine.store import Snapshot
from tn2circ.graph.expressions import Marginal
from tn2circ.graph.narrowing import MAX_ALIKE, narrowed
from tn2circ.graph.nodes import Density, Graph, Node, OneHot, Operand, append, einsum_node
from tn2circ.graph.sweep import Pieces, Sweep, in_sweep_order
from tn2circ.leaves.base import Family
from tn2circ.limits import chunks

_MANY_DRAWS = 16
_STEP_WORK = 2**17  # the multiply-adds that take as long as a call
_MAX_ATTEMPTS = 16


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
        draws.append(add(Node(DrawState(variable, width, op.num_units), (masses,))))
        sweep.indicators.add(draws[-1])
        return [[draws[-1]]] * len(leaves)

    def draw_point(leaves: list[int], adjoints: list[int]) -> list[Pieces]:
        weights, own, variable = [], [], graph[leaves[0]].index
        for leaf, adjoint in zip(leaves, adjoints, strict=True):
            op, inputs, _ = graph[leaf]
            integral = add(Node(Density(op.families, is_integrated=True), inputs))
            weights.append(times(adjoint, integral) if op.integrand.is_log else adjoint)
            own.append((op.families, tuple([graph[k] for k in inputs])))
        draws.append(add(Node(DrawPoint(variable, width, own), tuple(weights))))
        value = functools.cache(lambda leaf: add(Node(AtPoint(variable, leaf), (draws[-1],))))
        return [list(map(value, _members(*leaf))) for leaf in own]

    def draw(leaves: list[int], adjoints: list[int]) -> list[Pieces]:
        is_discrete = isinstance(graph[leaves[0]].op, OneHot)
        return (draw_state if is_discrete else draw_point)(leaves, adjoints)

    sweep.run(draw)
    return [*sweep.nodes, Node(Collect(width), (draws[-1],))]


def _members(families: tuple[Family, ...], parameters: tuple[Node, ...]) -> list[Leaf]:
    remaining = iter(parameters)
    return [((f,), tuple([next(remaining) for _ in range(f.num_parameters)])) for f in families]
