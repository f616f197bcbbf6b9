"""Wide elementwise products as trees, for work that would grow with the square of their width."""

import math
from collections.abc import Callable

from tn2circ.graph.nodes import (
    Einsum,
    Graph,
    Node,
    Ones,
    Operand,
    append,
    einsum_node,
    group,
    long_labels,
    operands_of,
    rewrite,
    scaled_node,
)
from tn2circ.scaled import Labels

MAX_ALIKE = 4  # the levels of a tree of such products are few, and each is folded


def narrow(
    operands: list[Operand], sizes: Labels, add: Callable[[Node], int], width: int = MAX_ALIKE
) -> list[Operand]:
    """Return operands of which at most `width` have the same labels, `add`ing products of runs."""
    if len(operands) <= width:
        return operands
    alike: dict[Labels, list[Operand]] = {}
    for operand in operands:
        labels = long_labels(operand.labels, sizes)
        alike.setdefault(labels, []).append(operand._replace(labels=labels))
    for labels, own in alike.items():
        while len(own) > width:
            parts = [own[k : k + width] for k in range(0, len(own), width)]
            own[:] = [Operand(add(group(p, sizes)[0]), labels) if p[1:] else p[0] for p in parts]
    return [operand for own in alike.values() for operand in own]


def narrowed(graph: Graph, width: int = 2) -> Graph:
    """Return an equal graph whose elementwise products join `width` runs of variables at a time."""
    nodes: list[Node] = []
    firsts: list[float] = []  # the lowest variable under each node

    def add(node: Node) -> int:
        own = node.index if node.variable is not None else math.inf
        firsts.append(min([own, *[firsts[k] for k in node.inputs]]))
        return append(nodes, node)

    def replace(_: int, node: Node) -> int:
        if isinstance(op := node.op, Einsum):
            count = sum([firsts[k] < math.inf for k in node.inputs])
            if count > width:
                operands = sorted(operands_of(node), key=lambda operand: firsts[operand.node])
                operands[:count] = narrow(operands[:count], op.sizes, add, width)
                node = einsum_node(operands, op.output, op.sizes)
        return add(node)

    root = rewrite(graph, nodes, replace)
    if not nodes[root].inputs:  # a leaf needs a consumer, in which to be replaced
        add(scaled_node(root, add(Node(Ones(1))), nodes[root].op.num_units))
    return nodes
