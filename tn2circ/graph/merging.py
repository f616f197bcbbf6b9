"""Merging the linear layers that an integral leaves behind into their neighbours' weights.

A summed-out site of a Markov chain gives each row many non-zero terms. Once its matrix is
multiplied into the next core, or into the one before, there is one term again.
"""

from typing import Literal, TypeAlias

from tn2circ.graph.nodes import (
    Einsum,
    Graph,
    Node,
    Operand,
    einsum_node,
    has_variables,
    joint_labels,
    operands_of,
    prune,
)
from tn2circ.graph.transfers import matrix_of, times

Merging: TypeAlias = Literal["none", "up", "down"]


def merge(graph: Graph, merging: Merging) -> list[Node]:
    """Return an equal graph whose layers of one input have joined the layer above, or below."""
    varies, nodes = has_variables(graph), list(graph)

    def factors(node: Node) -> list[Operand]:
        operands = operands_of(node) if isinstance(node.op, Einsum) else []
        return [o for o in operands if o.node < len(graph) and varies[o.node]]

    def matrix(node: Node) -> int:
        return matrix_of(nodes, node, factors(node))

    def weighted(node: Node, weight: int, width: int) -> Node:
        """Return the factors of an einsum under another weight."""
        own, out = factors(node), len(node.op.sizes)
        operands = [*own, Operand(weight, (*joint_labels(own), out))]
        return einsum_node(operands, (out,), (*node.op.sizes, width))

    for number, node in enumerate(graph):
        if not (own := factors(node)):
            continue
        width, below = node.op.num_units, nodes[own[0].node]
        if len(own) == 1 and factors(below) and (merging == "down" or number == len(graph) - 1):
            product = times(nodes, matrix(below), matrix(node), below.op.num_units)
            nodes[number] = weighted(below, product, width)
            continue
        operands, sizes = operands_of(node), list(node.op.sizes)
        for factor in own if merging == "up" else ():
            if len(inputs := factors(below := nodes[factor.node])) == 1:
                operands[operands.index(factor)] = Operand(inputs[0].node, (len(sizes),))
                operands.append(Operand(matrix(below), (len(sizes), *factor.labels)))
                sizes.append(nodes[inputs[0].node].op.num_units)
        if len(operands) > len(own) + 1 or len(sizes) > len(node.op.sizes):
            node = einsum_node(operands, node.op.output, sizes)
            nodes[number] = weighted(node, matrix(node), width)
    return prune(nodes, len(graph) - 1)
