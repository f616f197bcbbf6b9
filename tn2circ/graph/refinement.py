"""Giving a graph one variable tree, where its splits differ but have a common refinement."""

import heapq

from tn2circ.graph.nodes import (
    Add,
    Einsum,
    Graph,
    Node,
    Operand,
    append,
    einsum_node,
    group,
    operands_of,
    rewrite,
)
from tn2circ.graph.scopes import Scope, Structure, size


def refine(graph: Graph) -> Graph:
    """Return an equal, structured graph if grouping the inputs of wide products makes one."""
    if Add not in {type(node.op) for node in graph}:  # only a sum can mix splits
        return graph
    structure = Structure(graph)
    if structure.integration_fault or not structure.split_fault:
        return graph
    if (parents := _parents(structure)) is None:
        return graph
    nodes, scopes = list[Node](), structure.scopes

    def replace(number: int, node: Node) -> Node:
        if not isinstance(node.op, Einsum):
            return node
        scope, parts = scopes[number], [scopes[k] for k in graph[number].inputs]
        targets = [scope if part == scope else parents.get(part, scope) for part in parts]
        return _regroup(nodes, node, scope, targets, parents)

    rewrite(graph, nodes, replace)
    return nodes


def _parents(structure: Structure) -> dict[Scope, Scope] | None:
    """Return the next larger scope of each, or None if two of them cross."""
    parents: dict[Scope, Scope] = {}
    shortcuts: dict[Scope, Scope] = {}

    def largest(scope: Scope) -> Scope:
        while scope in shortcuts:
            above = shortcuts[scope]
            shortcuts[scope] = scope = shortcuts.get(above, above)
        return scope

    for scope in sorted(structure.splits, key=size):
        children = set(map(largest, structure.splits[scope]))
        if sum(map(size, children)) != size(scope):
            return None
        for child in children:
            parents[child] = shortcuts[child] = scope
    return parents


def _regroup(
    nodes: list[Node], node: Node, scope: Scope, targets: list[Scope], parents: dict[Scope, Scope]
) -> Node:
    """Return the node with its operands gathered, smallest scope first, into their targets."""
    waiting: dict[Scope, list[Operand]] = {}
    for operand, target in zip(operands_of(node), targets, strict=True):
        waiting.setdefault(target, []).append(operand)
    queue = sorted((size(target), target) for target in waiting)
    while (target := heapq.heappop(queue)[1]) != scope:
        product, labels = group(waiting.pop(target), node.op.sizes)
        if (above := parents[target]) not in waiting:
            heapq.heappush(queue, (size(above), above))
        waiting.setdefault(above, []).append(Operand(append(nodes, product), labels))
    return einsum_node(waiting[scope], node.op.output, node.op.sizes)
