"""Layers as matrices, and long chains of them as pairwise products.

A narrow chain is bound by the overhead of a few calls for each site. As a tree of matrix products
it takes more arithmetic, but each level of the tree is folded into one call.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence

from tn2circ.graph.nodes import (
    Einsum,
    Graph,
    Identity,
    Node,
    Ones,
    Operand,
    append,
    einsum_node,
    joint_labels,
    operands_of,
    prune,
)

_MAX_WIDTH = 36  # of the messages; a product of wider matrices takes longer than a site's calls
_MIN_LINKS, _MIN_ALIKE = 16, 4  # in all and for each shape of link, or little would be folded


def balanced(graph: Graph, varies: Callable[[Node], bool]) -> Graph:
    """Return an equal graph whose long, narrow chains without rows have logarithmic depth.

    `varies` says whether a node differs by row, whatever its inputs.
    """
    links = _find_links(graph, varies)
    nodes, chains = list(graph), list[list[int]]()
    inner = {graph[number].inputs[position] for number, position in links.items()}
    for end in links.keys() - inner:
        chain = [end]
        while (below := graph[chain[-1]].inputs[links[chain[-1]]]) in links:
            chain.append(below)
        if len(chain) >= max(_MIN_LINKS, _MIN_ALIKE * len({graph[k].op for k in chain})):
            chains.append(chain[::-1])

    for chain in chains:
        first = graph[chain[0]].inputs[links[chain[0]]]
        level = [(first, graph[first].op.num_units)]
        for k in chain:
            message = operands_of(graph[k])[links[k]]
            level.append((matrix_of(nodes, graph[k], [message]), graph[k].op.num_units))
        while len(level) > 1:
            pairs = zip(level[::2], level[1::2], strict=False)
            level[: len(level) & ~1] = [(times(nodes, a, b, n), m) for (a, n), (b, m) in pairs]
        nodes[chain[-1]] = nodes[level[0][0]]
    return prune(nodes, len(graph) - 1) if chains else graph


def matrix_of(nodes: list[Node], node: Node, factors: Sequence[Operand]) -> int:
    """Add an einsum's weight on some of its operands, as (their joint labels, its output)."""
    sizes, output, labels = list(node.op.sizes), list(node.op.output), joint_labels(factors)
    parts = [operand for operand in operands_of(node) if operand not in factors]
    for position, label in enumerate(node.op.output):
        if label in labels:  # it passes through, and so needs a copy
            output[position] = len(sizes)
            sizes.append(sizes[label])
            copy = append(nodes, Node(Identity(sizes[label])))
            parts.append(Operand(copy, (label, output[position])))
    for label in set(labels).difference(joint_labels(parts)):
        parts.append(Operand(append(nodes, Node(Ones(sizes[label]))), (label,)))
    if parts == [Operand(parts[0].node, (*labels, *output))]:
        return parts[0].node
    return append(nodes, einsum_node(parts, (*labels, *output), sizes))


def times(nodes: list[Node], a: int, b: int, inner: int) -> int:
    """Add the product of two nodes, as matrices that share an axis of size `inner`."""
    sizes = nodes[a].op.num_units // inner, inner, nodes[b].op.num_units // inner
    return append(nodes, einsum_node([Operand(a, (0, 1)), Operand(b, (1, 2))], (0, 2), sizes))


def _find_links(graph: Graph, varies: Callable[[Node], bool]) -> dict[int, int]:
    """Return the narrow einsums without rows that alone read their deepest input, and its place."""
    uses = Counter([k for node in graph for k in node.inputs])
    links, depths = dict[int, int](), list[float]()  # a depth is infinite if there are rows
    for number, node in enumerate(graph):
        op, inputs, _ = node
        below = list(map(depths.__getitem__, inputs))
        depths.append(depth := math.inf if varies(node) else 1 + max(below) if below else 1)
        if depth < math.inf and type(op) is Einsum and len(inputs) > 1:
            k = inputs[position := below.index(depth - 1)]
            is_narrow = max(op.num_units, graph[k].op.num_units) <= _MAX_WIDTH
            if is_narrow and uses[k] == 1 and not op.conjugated[position]:
                links[number] = position
    return links
