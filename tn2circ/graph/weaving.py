"""The graph of a density operator, and the tensors that are contracted with its legs."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from tn2circ.graph.expressions import Base, Expression, Integral, Square
from tn2circ.graph.narrowing import narrowed
from tn2circ.graph.nodes import (
    Add,
    Density,
    Einsum,
    Graph,
    Node,
    Operand,
    append,
    einsum_node,
    operands_of,
    prune,
    rewrite,
)
from tn2circ.graph.rerooting import reroot
from tn2circ.leaves.base import Family, Integrand
from tn2circ.limits import check_size
from tn2circ.scaled import Labels

KET, BRA = -1, -2
_RENUMBER = "Give each subtree consecutive sites, or pass `to_tensor_train(state)`."


class Factor(NamedTuple):
    """A constant node at a leaf. Each of its legs is the leaf's KET or BRA, or a bond's number."""

    node: Node
    legs: Labels


class _Leg(Family):
    """A placeholder. Squared, indicators would share their state, but densities keep both axes."""

    name, integrand = "leg", Integrand


class Sandwich(Expression):
    """<psi|operator|psi>, for a chain of cores (left, out, in, right) on some of the sites.

    Args:
        cores: a weight for each of those sites, in the order of their chain.
        ranks: of their bonds, ends included. The last bond's states are the outputs.
    """

    def __init__(self, state: Expression, cores: dict[int, Node], ranks: Sequence[int]) -> None:
        super().__init__(Square(state))
        self.operands, self.num_states, self.is_mass = (state,), {}, False
        self.cores, self.ranks, self.num_outputs = cores, ranks, ranks[-1]

    def build(self, within: frozenset[int] | None) -> Graph:
        graph = narrowed(density_graph(self.operand, self.cores))
        return weave(graph, chain_leaves(self.cores, (BRA, KET)), self.ranks)


def density_graph(state: Expression, sites: Collection[int]) -> Graph:
    """Return the state times its conjugate, traced over everything but some discrete variables.

    Each of those is left as a placeholder leaf, whose units are (ket, bra).
    """
    nodes = [
        Node(Density((_Leg(node.op.num_units),)), (), node.index)
        if node.variable in sites
        else node
        for node in state.graph
    ]
    square = Square(Base(nodes, {**state.num_states, **state.hidden}))
    return Integral(square, frozenset(state.num_states).difference(sites)).build(None)


def centred(graph: Graph) -> Graph:
    """Return an equal graph whose output has half of the variables on each side, if it can."""
    graph = narrowed(graph)
    variables = list(dict.fromkeys(node.index for node in graph if node.variable is not None))
    return reroot(graph, set(variables[: len(variables) // 2]), ())


def weave(
    graph: Graph,
    leaves: Mapping[int, Sequence[Factor]],
    ranks: Sequence[int],
    remedy: str = _RENUMBER,
) -> Graph:
    """Return a narrowed graph with the leaves of some variables replaced by factors.

    A bond runs along the graph's own tree, from one of its two leaves to the other. Those with
    only one leaf run on to the output, whose units are then (*those bonds in order, unit).
    """
    nodes: list[Node] = []
    bonds: list[list[int]] = []  # those that leave each node

    def einsum(node: Node, inputs: tuple[int, ...]) -> tuple[Node, list[int]]:
        op, operands, crossing = node.op, [], list[int]()
        sizes, labels = list(op.sizes), dict[int, int]()
        for bond in [bond for k in node.inputs for bond in bonds[k]]:
            if bond not in labels:
                labels[bond] = len(sizes)
                sizes.append(ranks[bond])
                crossing.append(bond)
            else:
                crossing.remove(bond)
        for operand, moved in zip(operands_of(node), inputs, strict=True):
            if (leaf := graph[operand.node]).variable not in leaves:
                axes = (*map(labels.__getitem__, bonds[operand.node]), *operand.labels)
                operands.append(operand._replace(node=moved, labels=axes))
                continue
            legs: dict[int, Labels] = {bond: (label,) for bond, label in labels.items()}
            legs[KET], legs[BRA] = _split(leaf, operand.labels, op.sizes)
            for factor in leaves[leaf.index]:
                axes = tuple([k for leg in factor.legs for k in legs.get(leg, ())])
                operands.append(Operand(append(nodes, factor.node), axes))
        output = (*map(labels.__getitem__, crossing := sorted(crossing)), *op.output)
        if len(crossing) > 1:
            what = f"A message that carries {len(crossing)} bonds along this state's tree"
            check_size(what, [sizes[k] for k in output], 8, remedy)
        return einsum_node(operands, output, sizes), crossing

    def replace(number: int, node: Node) -> Node:
        own: list[int] = []
        if node.variable in leaves:
            own = [leg for factor in leaves[node.index] for leg in factor.legs]
            own = [leg for leg in own if leg >= 0 and ranks[leg] > 1]
        elif isinstance(node.op, Einsum):
            node, own = einsum(graph[number], node.inputs)
        elif isinstance(node.op, Add):
            own = bonds[graph[number].inputs[0]]
            node = node._replace(op=Add(nodes[node.inputs[0]].op.num_units))
        bonds.append(own)
        return node

    return prune(nodes, rewrite(graph, nodes, replace))


def chain_leaves(cores: Mapping[int, Node], legs: Labels) -> dict[int, list[Factor]]:
    """Return the factors of a chain whose core k is (bond k, *legs, bond k + 1)."""
    return {site: [Factor(core, (k, *legs, k + 1))] for k, (site, core) in enumerate(cores.items())}


def _split(leaf: Node, labels: Labels, sizes: Labels) -> tuple[Labels, Labels]:
    """Return which of a leaf's labels make up its ket, and its bra. An indicator has no bra."""
    num_states = (leaf.op.families[0] if isinstance(leaf.op, Density) else leaf.op).num_units
    count = 0
    while math.prod(sizes[k] for k in labels[:count]) < num_states:
        count += 1
    return labels[:count], labels[count:]
