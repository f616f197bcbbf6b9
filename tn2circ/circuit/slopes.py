"""Logarithms, as derivatives by an exponent: log c is the slope of c^a at a = 0.

A query takes that slope after it has integrated, where products may be regrouped freely.
"""

import functools
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from tn2circ.graph.expressions import Expression
from tn2circ.graph.narrowing import MAX_ALIKE, narrow
from tn2circ.graph.nodes import (
    Add,
    Concat,
    Einsum,
    Elementwise,
    Graph,
    Node,
    Power,
    Scale,
    append,
    einsum_node,
    operands_of,
    prune,
    scaled_node,
)
from tn2circ.graph.powers import map_weights
from tn2circ.graph.scopes import Scopes
from tn2circ.graph.transfers import balanced
from tn2circ.limits import check_size
from tn2circ.scaled import UnitScaled


@dataclass(frozen=True, slots=True)
class _Moving(Power):
    """A power whose exponent changes at `rate`."""

    rate: float


@dataclass(frozen=True, slots=True)
class Log(Elementwise):
    """`rate * log|w| * |w|**exponent`. A zero stays zero."""

    exponent: float
    num_units: int
    rate: float
    sign: ClassVar = "any"

    def at(self, base: UnitScaled) -> UnitScaled:
        return base.abs_power(self.exponent) * UnitScaled.of(self.rate * _logs(base))

    def gradient(self, base: UnitScaled) -> UnitScaled:
        factors = self.rate * (1 + self.exponent * _logs(base)) * base.mantissa.sgn()
        return base.abs_power(self.exponent - 1) * UnitScaled.of(factors)


def _logs(base: UnitScaled) -> Tensor:
    return base.log_abs().nan_to_num(neginf=0)


class Varied(Expression):
    """A power of a deterministic circuit, by whose exponent a `Slope` above it differentiates.

    The operand's `log_scale` is left out.
    """

    def __init__(self, operand: Expression, exponent: float) -> None:
        super().__init__(operand)
        self.exponent, self.powers = exponent, (0,) * len(operand.powers)

    def build(self, within: frozenset[int] | None) -> Graph:
        return _vary(self.operand.build(within), self.exponent, ())


class Slope(Expression):
    """An integral over all variables and its derivative, as two outputs."""

    def __init__(self, operand: Expression) -> None:
        super().__init__(operand)
        self.is_mass, self.num_outputs = False, 2

    def build(self, within: frozenset[int] | None) -> Graph:
        # First, because a derivative's two messages make no chain.
        graph = balanced(self.operand.build(within), lambda _: False)
        nodes, slope = _differentiate(graph, within)
        return prune(nodes, append(nodes, Node(Concat((1, 1)), (len(graph) - 1, slope))))


class Logarithm(Expression):
    """log |c| of a deterministic circuit, and 0 where c is."""

    def __init__(self, operand: Expression) -> None:
        super().__init__(operand)
        self.is_mass, self.powers = False, (0,) * len(operand.powers)

    def build(self, within: frozenset[int] | None) -> Graph:
        graph, powers = self.operand.build(within), self.operand.powers
        if within == frozenset():  # one message will do. As a power, it has no gradient at zeros.
            graph = map_weights(scaled_by(graph, powers), Power)
            return [*graph, Node(Log(0, self.num_outputs, 1), (len(graph) - 1,))]
        graph = _vary(graph, 0, powers)
        return prune(*_differentiate(graph, within))


def scaled_by(graph: Graph, powers: tuple[float, ...]) -> list[Node]:
    """Return a graph times these powers of its stores' scales."""
    product = scaled_node(len(graph) - 1, len(graph), graph[-1].op.num_units)
    return [*graph, Node(Scale(0, powers)), product]


def _vary(graph: Graph, exponent: float, powers: tuple[float, ...]) -> Graph:
    return map_weights(scaled_by(graph, powers), lambda k, n: _Moving(k * exponent, n, k))


def _differentiate(graph: Graph, within: frozenset[int] | None) -> tuple[list[Node], int]:
    """Return the graph with its derivative by the moving exponents, and the latter's number.

    It keeps the splits of `within`.
    """
    nodes, scopes, slopes = list(graph), Scopes(graph, within), dict[int, int]()

    @functools.cache
    def split(op: _Moving) -> tuple[Power, Log]:
        return Power(op.exponent, op.num_units), Log(op.exponent, op.num_units, op.rate)

    def record(number: int) -> int:
        op, inputs, _ = nodes[number]
        terms = [slopes[k] for k in inputs if k in slopes]
        if isinstance(op, Einsum):
            if len(terms) > MAX_ALIKE:
                shape = len(terms), len(inputs)
                check_size("This logarithm", shape, 512, "Use narrower products.")
            terms = [
                append(nodes, Node(op, (*inputs[:position], slopes[k], *inputs[position + 1 :])))
                for position, k in enumerate(inputs)
                if k in slopes
            ]
        if len(terms) > 1:
            terms = [append(nodes, Node(Add(op.num_units), tuple(terms)))]
        if terms:
            slopes[number] = terms[0]
        return number

    for number, node in enumerate(graph):
        if isinstance(op := node.op, _Moving):
            value, slope = split(op)
            nodes[number] = Node(value, node.inputs)
            slopes[number] = append(nodes, Node(slope, node.inputs))
            continue
        if isinstance(op, Einsum) and len(node.inputs) > MAX_ALIKE:  # each makes a term
            operands = operands_of(node)
            free = [operand for operand in operands if not scopes[operand.node]]
            free = narrow(free, op.sizes, lambda part: record(append(nodes, part)))
            kept = [operand for operand in operands if scopes[operand.node]]
            nodes[number] = einsum_node(kept + free, op.output, op.sizes)
        record(number)
    return nodes, slopes[len(graph) - 1]
