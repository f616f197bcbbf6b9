"""Powers of deterministic circuits. One term is non-zero at any x, so each weight is raised."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from tn2circ.graph.expressions import Expression
from tn2circ.graph.merging import Merging, merge
from tn2circ.graph.nodes import (
    Einsum,
    Elementwise,
    Graph,
    Node,
    Power,
    append,
    has_variables,
    prune,
)
from tn2circ.scaled import UnitScaled


@dataclass(frozen=True, slots=True)
class SignedPower(Elementwise):
    """The values to a whole power, with their signs or phases. A zero stays zero."""

    exponent: float
    num_units: int
    is_holomorphic: ClassVar = True
    sign: ClassVar = "kept"

    def at(self, base: UnitScaled) -> UnitScaled:
        phases = base.mantissa.sgn().masked_fill(base.mantissa == 0, 1)
        return base.abs_power(self.exponent) * UnitScaled.of(phases**self.exponent)

    def gradient(self, base: UnitScaled) -> UnitScaled:
        lower = SignedPower(self.exponent - 1, self.num_units).at(base)
        return UnitScaled.of(self.exponent * lower.mantissa.conj(), lower.exponent)


class Deterministic(Expression):
    """A circuit that its maker has proved deterministic, perhaps after merging linear layers."""

    def __init__(self, operand: Expression, merging: Merging) -> None:
        super().__init__(operand)
        self.merging = merging

    def build(self, within: frozenset[int] | None) -> Graph:
        graph = self.operand.graph  # the proof holds for this graph alone
        if self.merging == "none":
            return graph
        return self.memo(merge, lambda: merge(graph, self.merging))


class Raised(Expression):
    """A deterministic circuit, or its absolute value, to a power on its support."""

    def __init__(self, operand: Expression, exponent: float, keeps_sign: bool) -> None:
        super().__init__(operand)
        self.exponent, self.keeps_sign = exponent, keeps_sign
        self.powers = tuple(exponent * power for power in operand.powers)
        self.is_mass = not keeps_sign

    def build(self, within: frozenset[int] | None) -> Graph:
        kind = SignedPower if self.keeps_sign else Power
        return map_weights(self.operand.build(within), lambda k, n: kind(k * self.exponent, n))


def map_weights(graph: Graph, function: Callable[[float, int], Elementwise]) -> list[Node]:
    """Return the graph with a function applied to each largest part that has no variables.

    `function` makes the operation, given the exponent of a power that it replaces and a width.
    """
    varies, nodes = has_variables(graph), list(graph)

    function = functools.cache(function)

    @functools.cache  # a tied weight is mapped once
    def apply(node: Node) -> int:
        width = node.op.num_units
        op, number = function(1, width), append(nodes, node)
        if type(node.op) is Power and not op.is_holomorphic:
            op, (number,) = function(node.op.exponent, width), node.inputs
        return append(nodes, Node(op, (number,)))

    for number, node in enumerate(graph):
        if varies[number] and isinstance(node.op, Einsum):
            inputs = tuple([k if varies[k] else apply(graph[k]) for k in node.inputs])
            nodes[number] = Node(node.op, inputs)
    return prune(nodes, len(graph) - 1 if varies[-1] else apply(graph[-1]))
