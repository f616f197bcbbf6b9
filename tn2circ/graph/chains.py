"""The parts of a graph that are chains: each node a weight, a discrete leaf and the one before."""

import functools
from typing import Any, NamedTuple

from tn2circ.graph.nodes import (
    Einsum,
    Graph,
    Node,
    OneHot,
    Weight,
    append,
    long_labels,
    prune,
    rewrite,
)

_MAX_INFLATION = 8  # of the parameters, when tables are multiplied into cores
# Tied cores are copied for each site, which is worth it only if they are few or small.
_MAX_UNTIED, _MAX_UNTIED_CORE = 2**22, 2**13
_NO_LEAF = Node(OneHot(1)), None


class Site(NamedTuple):
    """A node of a chain, whose core is `einsum("{weight_axes},s{leaf_axis}->lsr", weight, table)`.

    A table of None is the identity, and k is the leaf's unit unless that is also l or r.
    """

    weight: Node
    table: Node | None
    weight_axes: str
    leaf_axis: str
    shape: tuple[int, int, int]  # (left, state, right)
    variable: int  # -1 if there is no leaf
    previous: int  # the node before it, or -1


def find_chains(graph: Graph) -> dict[int, Site]:
    """Return each node that ends a chain, with its own site."""
    sites: dict[int, Site] = {}
    for number, node in enumerate(graph):
        if isinstance(node.op, Einsum) and len(node.inputs) <= 3:
            site = _site(graph, node)
            if site and (site.previous < 0 or site.previous in sites):
                sites[number] = site
    return sites


def sites_to(chains: dict[int, Site], end: int) -> list[Site] | None:
    """Return the sites of the chain that ends at a node, if its cores are worth making."""
    if end not in chains:
        return None
    sites = [chains[end]]
    while sites[-1].previous >= 0:
        sites.append(chains[sites[-1].previous])
    arrays = [site.weight for site in sites] + [site.table for site in sites if site.table]
    size = sum([left * states * right for left, states, right in (site.shape for site in sites)])
    if size > max(_MAX_UNTIED, _MAX_UNTIED_CORE * len(sites)):
        arrays = list(set(arrays))
    is_compact = size <= _MAX_INFLATION * sum([node.op.num_units for node in arrays])
    return sites[::-1] if is_compact and len({node.op.store for node in arrays}) == 1 else None


def merge_hidden(graph: Graph) -> tuple[Graph, dict[int, int]]:
    """Return a purified chain as a plain one, and for each variable the size of its hidden leg.

    A variable's states become the pairs of a state and a hidden one. Other hidden legs remain.
    """
    nodes, sizes = list[Node](), dict[int, int]()

    def replace(number: int, node: Node) -> Node:
        if not isinstance(op := node.op, Einsum) or len(inputs := node.inputs) < 3:
            return node
        (own, leg, _), (state, hidden, axes) = (nodes[k] for k in inputs[-3:]), op.inputs[-3:]
        is_pair = type(own.op) is type(leg.op) is OneHot and own.index >= 0 > leg.index
        is_inner = all(sum(k in place for place in (*op.inputs, op.output)) == 2 for k in axes[:-1])
        if not (is_pair and is_inner and axes[-3:-1] == state + hidden and len(state) == 1):
            return node
        count, sizes[own.index] = own.op.num_units * leg.op.num_units, leg.op.num_units
        merged = [{state: count, hidden: 1}.get((k,), n) for k, n in enumerate(op.sizes)]
        labels = (*op.inputs[:-2], axes[:-2] + axes[-1:])
        op = Einsum(labels, op.output, tuple(merged), op.conjugated[1:])
        return Node(op, (*inputs[:-3], append(nodes, own._replace(op=OneHot(count))), inputs[-1]))

    return prune(nodes, rewrite(graph, nodes, replace)), sizes


def _site(graph: Graph, node: Node) -> Site | None:
    inputs = node.inputs
    kinds: tuple[Any, ...] = tuple([type(graph[k].op) for k in inputs])
    leaves = [_leaf(graph, k) for k in inputs]
    if (roles := _roles(node.op, kinds, tuple(map(bool, leaves)))) is None:
        return None
    (weight, own, before), weight_axes, leaf_axis, left, right = roles
    indicator, table = [*leaves, None][own] or _NO_LEAF
    shape, previous = (left, indicator.op.num_units, right), inputs[before] if before >= 0 else -1
    return Site(
        graph[inputs[weight]], table, weight_axes, leaf_axis, shape, indicator.index, previous
    )


@functools.lru_cache(4096)
def _roles(
    op: Einsum, kinds: tuple[type, ...], are_leaves: tuple[bool, ...]
) -> tuple[tuple[int, int, int], str, str, int, int] | None:
    """Return the positions of the weight, leaf and prefix, or -1; both axes; and both ranks."""
    factors = [position for position, kind in enumerate(kinds) if kind is not Weight]
    if len(factors) != len(kinds) - 1 or not factors or any(op.conjugated):
        return None
    # Of two leaves, an indicator can only be this site's; a table can also start the chain.
    factors.sort(key=lambda position: (kinds[position] is OneHot, are_leaves[position]))
    weight, own = kinds.index(Weight), factors.pop() if are_leaves[factors[-1]] else -1
    if len(factors) > 1:
        return None
    before, places = factors[0] if factors else -1, (*op.inputs, ())
    axes, sizes = dict[int, str](), dict[str, int]()
    for letter, labels in {"k": places[own], "l": places[before], "r": op.output}.items():
        if len(long := long_labels(labels, op.sizes)) > 1 or (long and axes.get(long[0]) == "l"):
            return None
        axes.update(dict.fromkeys(long, letter))
        sizes[letter] = op.sizes[long[0]] if long else 1
    weight_axes = "".join([axes[label] for label in places[weight] if label in axes])
    leaf_axis = next((axes[label] for label in places[own] if label in axes), "k")
    if set(weight_axes) != set(axes.values()):
        return None
    weight_axes = _with_unit_axes(weight_axes, leaf_axis)
    return (weight, own, before), weight_axes, leaf_axis, sizes["l"], sizes["r"]


def _with_unit_axes(axes: str, leaf_axis: str) -> str:
    """Add the axes of size 1, in the order of a core if the others allow it."""
    usual = "lkr" if leaf_axis == "k" else "lr"
    if axes == "".join([letter for letter in usual if letter in axes]):
        return usual
    return axes + "".join([letter for letter in usual if letter not in axes])


def _leaf(graph: Graph, number: int) -> tuple[Node, Node | None] | None:
    """Return the indicator of an observed leaf, and its table (state, unit) if it has one."""
    node, table = graph[number], None
    if type(op := node.op) is Einsum and op.inputs == ((0,), (0, 1)) and op.output == (1,):
        node, table = (graph[k] for k in node.inputs)
        if type(table.op) is not Weight or any(op.conjugated):
            return None
    return (node, table) if type(node.op) is OneHot and not node.op.evidence else None
