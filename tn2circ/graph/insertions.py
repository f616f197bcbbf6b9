"""Graphs that insert an operator at each site of a density operator, and at each pair of sites.

Messages without an operator go up, and environments come down. Each node also sends up a stack
of messages, with an operator at one of its sites in each. A pair is closed where its two stacks
meet, so a chain that is rooted in its middle takes n^2 / 4 products of a message with a site.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tn2circ.graph.nodes import (
    Add,
    Concat,
    Einsum,
    Graph,
    Identity,
    Node,
    Ones,
    Operand,
    adjoint_node,
    append,
    einsum_node,
    has_variables,
    operands_of,
    prune,
)

Slots = tuple[int, ...]  # for each message of a stack, the number of its operator


class Insertions(NamedTuple):
    """A graph whose outputs are some sites' (ket, bra) matrices, and then some blocks of pairs.

    A block has a row for each operator of its first slots, and a column for each of its second.
    Where a site or a pair is there several times, its parts add up.
    """

    graph: Graph
    sites: list[int]
    blocks: list[tuple[Slots, Slots]]


def insert(density: Graph, operators: Mapping[int, tuple[Node, Slots]]) -> Insertions:
    """Return the insertions into a narrowed density graph.

    Args:
        operators: for each site, a constant (slot, ket, bra). Without any there are no pairs.
    """
    nodes = [
        n if n.variable is None else Node(Identity(math.isqrt(n.op.num_units))) for n in density
    ]
    has_sites = has_variables(density)

    def join(parts: Sequence[int], adds: bool, after: Sequence[int] = ()) -> int:
        widths = tuple([nodes[k].op.num_units for k in parts])
        op = Add(widths[0]) if adds else Concat(widths + (0,) * len(after))
        return append(nodes, Node(op, (*parts, *after))) if parts[1:] else parts[0]

    arriving = defaultdict(list, {len(density) - 1: [append(nodes, Node(Ones(1)))]})
    environments: dict[int, int] = {}
    for number, node in reversed(list(enumerate(density))):
        if not has_sites[number]:
            continue
        environments[number] = above = join(arriving.pop(number), adds=True)
        for position, k in enumerate(node.inputs):
            if has_sites[k] and isinstance(node.op, Einsum):
                arriving[k].append(append(nodes, adjoint_node(node, position, above)))
            elif has_sites[k]:
                arriving[k].append(above)

    stacks: dict[int, tuple[int, Slots]] = {}

    def stacked(node: Node, positions: Sequence[int], above: int | None = None) -> int:
        """Add an einsum with stacks for some inputs, and closed by its environment if given."""
        operands, sizes, axes = operands_of(node), list(node.op.sizes), list[int]()
        for position in positions:
            stack, slots = stacks[node.inputs[position]]
            axes.append(len(sizes))
            sizes.append(len(slots))
            operands[position] = Operand(stack, (axes[-1], *operands[position].labels))
        if above is None:
            return append(nodes, einsum_node(operands, (*axes, *node.op.output), sizes))
        operands.append(Operand(above, node.op.output))
        return append(nodes, einsum_node(operands, (*axes,), sizes))

    leaves = [k for k, node in enumerate(density) if node.variable is not None]
    outputs, blocks = [environments[k] for k in leaves], list[tuple[Slots, Slots]]()
    for number in sorted(environments) if operators else ():
        node = density[number]
        if node.variable is not None:
            weight, slots = operators[node.index]
            stacks[number] = append(nodes, weight), slots
            continue
        below = sorted((stacks[k][1], p) for p, k in enumerate(node.inputs) if has_sites[k])
        runs, positions = zip(*below, strict=True)
        if isinstance(node.op, Add):
            parts, adds = [stacks[k][0] for k in node.inputs], len(set(runs)) == 1
            order = [stacks[k][1] for k in node.inputs[: 1 if adds else None]]
            stacks[number] = join(parts, adds), sum(order, ())
            continue
        pairs = itertools.combinations(positions, 2)
        outputs += (closed := [stacked(node, pair, environments[number]) for pair in pairs])
        blocks += itertools.combinations(runs, 2)
        # Pairs are closed before the stack moves on, or a plan would keep every stack to the end.
        parts = [stacked(node, [position]) for position in positions]
        stacks[number] = join(parts, adds=False, after=closed), sum(runs, ())
    root = join(outputs, adds=False)
    return Insertions(prune(nodes, root), [density[k].index for k in leaves], blocks)
