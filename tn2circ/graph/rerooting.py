"""Moving a graph's output to where the messages that differ by row are smallest.

A circuit with one output is linear in any node that has one consumer. Reversing the
einsums on the path to that node gives its environment, and the output is their product.
"""

import collections
from collections.abc import Collection
from typing import Any

from tn2circ.graph.nodes import (
    Einsum,
    Graph,
    Node,
    Ones,
    Operand,
    adjoint_node,
    append,
    einsum_node,
    prune,
)

_OBSERVED, _UNOBSERVED = 1, 2  # whether some row observes a variable, and whether some does not
# An integrated part is shared by all rows. An observed one sends a vector, and others a matrix.
_COSTS = {0: 0, _UNOBSERVED: 0, _OBSERVED: 1, _OBSERVED | _UNOBSERVED: 16}


def reroot(graph: Graph, integrated: Collection[int], mixed: Collection[int]) -> Graph:
    """Return an equal graph. Variables are observed, unless integrated in all rows or in some."""
    path = _best_path(graph, integrated, mixed) if graph[-1].op.num_units == 1 else []
    if not path:
        return graph
    nodes = list(graph)
    # Without a factor of 1 at its start, a reversed chain is a chain too.
    environment: Any = None if graph[-1].inputs[1:] else append(nodes, Node(Ones(1)))
    for parent, position in path:
        environment = append(nodes, adjoint_node(graph[parent], position, environment))
    child = graph[parent].inputs[position]
    operands = [Operand(child, (0,)), Operand(environment, (0,))]
    root = einsum_node(operands, (), (graph[child].op.num_units,))
    return prune(nodes, append(nodes, root))


def _best_path(
    graph: Graph, integrated: Collection[int], mixed: Collection[int]
) -> list[tuple[int, int]]:
    """Return the (node, input position) steps from the output to the best new root."""
    below: list[int] = []
    for node in graph:
        kind = 0
        if (variable := node.variable) is not None:
            kind = _UNOBSERVED if variable in integrated else _OBSERVED
            kind |= _UNOBSERVED * (variable in mixed)
        for k in node.inputs:
            kind |= below[k]
        below.append(kind)
    uses = collections.Counter(k for node in graph for k in node.inputs)

    # For each possible root: the change in cost, what lies outside it, and the step to it.
    options = {len(graph) - 1: (0, 0, (-1, -1))}
    for parent in reversed(range(len(graph))):
        op, inputs, _ = graph[parent]
        if parent not in options or not isinstance(op, Einsum):
            continue
        cost, outside, _ = options[parent]
        counts = [sum([bool(below[k] & bit) for k in inputs]) for bit in (_OBSERVED, _UNOBSERVED)]
        for position, k in enumerate(inputs):
            if below[k] and uses[k] == 1 and not op.conjugated[position] and graph[k].inputs:
                rest = outside
                for bit, count in zip((_OBSERVED, _UNOBSERVED), counts, strict=True):
                    rest |= bit * (count > bool(below[k] & bit))
                options[k] = (cost + _COSTS[rest] - _COSTS[below[parent]], rest, (parent, position))

    path, best = [], min(options, key=lambda k: options[k][0])
    while (step := options[best][2])[0] >= 0:
        path.append(step)
        best = step[0]
    return path[::-1]
