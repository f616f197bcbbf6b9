"""The exponential of a sum of one-variable terms, however the circuit writes that sum.

Such a circuit is its own tangent: c(x) = c(u) + the sum over i of A_i[x_i] - A_i . u, where u
weighs all states equally and A_i is the adjoint of variable i's indicators.
"""

import functools
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from tn2circ.circuit.residues import reduced, residues
from tn2circ.circuit.slopes import scaled_by
from tn2circ.engine.store import Snapshot
from tn2circ.graph.expressions import Expression
from tn2circ.graph.nodes import (
    Elementwise,
    Graph,
    Node,
    Ones,
    Operand,
    Power,
    append,
    einsum_node,
    prune,
    scaled_node,
)
from tn2circ.graph.sweep import Pieces, Sweep
from tn2circ.scaled import UnitScaled


@dataclass(frozen=True, slots=True)
class Exp(Elementwise):
    """`exp(rate * w)`."""

    rate: float
    num_units: int
    is_holomorphic: ClassVar = True

    def at(self, base: UnitScaled) -> UnitScaled:
        logs = self.rate * base.to_tensor(base.mantissa.dtype)
        return UnitScaled.of_log(logs.real, logs.dtype) * UnitScaled.of((logs - logs.real).exp())

    def gradient(self, base: UnitScaled) -> UnitScaled:
        values = self.at(base)
        return UnitScaled(self.rate * values.mantissa.conj(), values.exponent)


class Exponential(Expression):
    """It is a product with one factor for each variable."""

    def __init__(self, operand: Expression) -> None:
        super().__init__(operand)
        self.is_mass, self.powers = False, (0,) * len(operand.powers)

    def build(self, within: frozenset[int] | None) -> Graph:
        graph = scaled_by(self.operand.graph, self.operand.powers)
        nodes, factors = list(graph), list[int]()
        add = functools.partial(append, nodes)

        def dot(a: int, b: int) -> int:
            return add(einsum_node([Operand(k, (0,)) for k in (a, b)], (), [nodes[a].op.num_units]))

        def exp(rate: float, number: int) -> int:
            return add(Node(Exp(rate, nodes[number].op.num_units), (number,)))

        for number, node in enumerate(graph):
            if node.variable is not None:
                ones = add(Node(Ones(count := node.op.num_units)))
                share = add(Node(Power(-1, 1), (dot(ones, ones),)))
                nodes[number] = scaled_node(ones, share, count)

        def visit(leaves: list[int], adjoints: list[int]) -> list[Pieces]:
            adjoint = sweep.total(adjoints)
            factors.append(dot(add(graph[leaves[0]]), exp(1, adjoint)))
            factors.append(exp(-1, dot(adjoint, leaves[0])))
            return [[leaf] for leaf in leaves]

        (sweep := Sweep(graph, nodes, self.num_states)).run(visit)
        operands = [Operand(k, ()) for k in (*factors, exp(1, len(graph) - 1))]
        return prune(nodes, add(einsum_node(operands, (), ())))


def is_additive(expression: Expression, snapshot: Snapshot) -> bool:
    """Return whether a discrete circuit is exactly linear along a random line through its rows."""
    if len(expression.num_states) < 2:
        return True

    def leaf(step: int, node: Node) -> Tensor:
        start, slope = np.random.default_rng(node.index).integers(
            2**20, size=(2, node.op.num_units)
        )
        weights = torch.from_numpy(start + step * slope).double()
        weights[0] += 1 - weights.sum()  # as those of a row do, they sum to 1
        return weights

    a, b, c = (residues(expression.graph, snapshot, functools.partial(leaf, k)) for k in range(3))
    return not reduced(a - 2 * b + c).any()
