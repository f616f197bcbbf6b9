"""The product of two graphs, layer by layer, with weights left as separate factors.

Only the parts that hold the variables in `within` are multiplied out, because
only an integral needs that. Elsewhere each factor keeps its own nodes, and so
sends one vector rather than an outer product.
"""

from collections.abc import Collection, Generator

from tn2circ.errors import IntractableError
from tn2circ.graph.nodes import (
    Add,
    Density,
    Einsum,
    Graph,
    Identity,
    Node,
    OneHot,
    Operand,
    append,
    einsum_node,
    extend,
    group,
    operands_of,
    prune,
    recurse,
)
from tn2circ.graph.scopes import Scope, Scopes, size, union
from tn2circ.scaled import Labels

Pair = tuple[int, int]


def multiply(a: Graph, b: Graph, within: Collection[int] | None) -> Graph:
    """Return the Kronecker product of the outputs of two graphs on the same stores."""
    scopes = Scopes(a, within), Scopes(b, within)
    extend(nodes := list(a), b)
    product = _Product(nodes, [*scopes[0], *scopes[1]], scopes, conjugates=False)
    return prune(product.nodes, recurse(product.pair, (len(a) - 1, len(a) + len(b) - 1)))


def square(graph: Graph, within: Collection[int] | None) -> Graph:
    """Return the graph times its conjugate, summed over the outputs."""
    scopes, root = Scopes(graph, within), len(graph) - 1
    product = _Product(list(graph), list(scopes), (scopes, scopes), conjugates=True)
    nodes, width = product.nodes, graph[root].op.num_units
    if not scopes[root]:
        operands = [Operand(root, (0,)), Operand(root, (0,), True)]
    else:
        outer = recurse(product.pair, (root, root))
        if width == 1:
            return prune(nodes, outer)
        if traced := _trace(nodes[outer]):
            return prune(nodes, append(nodes, traced))
        operands = [Operand(outer, (0, 1)), Operand(append(nodes, Node(Identity(width))), (0, 1))]
    return prune(nodes, append(nodes, einsum_node(operands, (), (width, width))))


def _multiply_densities(a: Node, b: Node) -> Node:
    if a.op.families and b.op.families and a.op.integrand is not b.op.integrand:
        raise IntractableError(
            f"Variable {a.index} has {a.op.families[0].name} and {b.op.families[0].name} leaves, "
            "whose product has no exact integral here. Give it Gaussians alone, or any of the "
            "bounded families."
        )
    return Node(Density(a.op.families + b.op.families), a.inputs + b.inputs, a.index)


def _trace(node: Node) -> Node | None:
    """Return a squared sum layer summed over its outputs, so that its weights can meet first."""
    if not isinstance(node.op, Einsum) or len(node.op.output) != 2:
        return None
    merged = _merge_labels(operands_of(node), (), *node.op.output)
    return einsum_node(*merged, node.op.sizes) if merged else None


def _merge_labels(
    operands: list[Operand], output: Labels, kept: int, copy: int
) -> tuple[list[Operand], Labels] | None:
    """Rename the label `copy` to `kept`, unless an operand or the output has both."""
    places = [output, *(operand.labels for operand in operands)]
    if any(kept in labels and copy in labels for labels in places):
        return None
    output, *renamed = (tuple([kept if k == copy else k for k in labels]) for labels in places)
    operands = [
        Operand(o.node, axes, o.is_conjugated) for o, axes in zip(operands, renamed, strict=True)
    ]
    return operands, output


class _Product:
    """The nodes of both factors, to which the nodes of their product are added."""

    def __init__(
        self, nodes: list[Node], scopes: list[Scope], sides: tuple[Scopes, Scopes], conjugates: bool
    ) -> None:
        self.nodes, self.scopes = nodes, dict(enumerate(scopes))
        self.sides, self.conjugates = sides, conjugates
        self._is_aligned = sides[0].is_ordered_like(sides[1])
        self._groups: dict[Node, int] = {}

    def pair(self, pair: Pair) -> Generator[Pair, int, int]:
        """Add the node whose units are all products of a unit of each of two nodes."""
        (u, v), (a, b) = pair, (self.nodes[k] for k in pair)
        whole = self._stays_whole(u, v, 0), self._stays_whole(v, u, 1)
        for side, node in enumerate((a, b)):
            if isinstance(node.op, Add) and not whole[side]:
                terms = []
                for k in node.inputs:
                    terms.append((yield (u, k) if side else (k, v)))
                return append(self.nodes, Node(Add(a.op.num_units * b.op.num_units), tuple(terms)))
        if isinstance(a.op, Density) and isinstance(b.op, Density) and self._overlap(u, v):
            return append(self.nodes, _multiply_densities(a, b))

        left, left_output, left_sizes = self._open(u, whole[0])
        right, right_output, right_sizes = self._open(v, whole[1])
        offset, sizes = len(left_sizes), left_sizes + right_sizes
        right = [Operand(k, tuple([j + offset for j in axes]), flag) for k, axes, flag in right]
        output = left_output + tuple([k + offset for k in right_output])

        operands, copies = [], []
        for lefts, rights in self._match(left, right):
            if not (lefts and rights):
                operands += lefts
                operands += [Operand(k, axes, flag != self.conjugates) for k, axes, flag in rights]
                continue
            first, second = self._group(lefts, sizes), self._group(rights, sizes)
            if all(isinstance(self.nodes[o.node].op, OneHot) for o in (first, second)):
                operands.append(first)
                copies.append((first.labels, second.labels))
            else:
                child = yield (first.node, second.node)
                operands.append(Operand(child, first.labels + second.labels))
        for kept, copy in copies:
            operands, output = self._equate(operands, output, kept, copy, sizes)
        return append(self.nodes, einsum_node(operands, output, sizes))

    def _stays_whole(self, own: int, other: int, side: int) -> bool:
        """Return whether a node can pass unopened, so that its inner labels widen nothing."""
        if self.conjugates or (self._is_aligned and self.scopes[own] == self.scopes[other] != ()):
            return False  # a square pairs only equal scopes
        count, others = size(self.scopes[own]), size(self.scopes[other])
        if count == 0 or not self._overlap(*((other, own) if side else (own, other))):
            return count <= 1  # else its splits stay at the root, where any tree can refine them
        if count >= others:
            return False
        sides = [self._open(own, True)[0], self._open(other, False)[0]]
        return len(self._overlaps(*(sides[::-1] if side else sides))) == 1

    def _open(self, number: int, is_whole: bool) -> tuple[list[Operand], Labels, Labels]:
        """Return a node's operands, output and sizes; a leaf is its own only operand."""
        node = self.nodes[number]
        if isinstance(node.op, Einsum) and not is_whole:
            return operands_of(node), node.op.output, node.op.sizes
        return [Operand(number, (0,))], (0,), (node.op.num_units,)

    def _group(self, operands: list[Operand], sizes: Labels) -> Operand:
        """Return operands as one, so that a wide product can follow a finer tree."""
        if len(operands) == 1:
            return operands[0]
        node, labels = group(operands, sizes)
        if node not in self._groups:
            self._groups[node] = append(self.nodes, node)
            self.scopes[self._groups[node]] = union(self.scopes[o.node] for o in operands)
        return Operand(self._groups[node], labels)

    def _equate(
        self, operands: list[Operand], output: Labels, kept: Labels, copy: Labels, sizes: Labels
    ) -> tuple[list[Operand], Labels]:
        """Make two indicators of one variable share their state."""
        if len(kept) == len(copy) == 1 and (
            merged := _merge_labels(operands, output, *kept, *copy)
        ):
            return merged
        width = next(self.nodes[o.node].op.num_units for o in operands if o.labels == kept)
        return [*operands, Operand(append(self.nodes, Node(Identity(width))), kept + copy)], output

    def _overlap(self, u: int, v: int) -> bool:
        pairs = [(0, self.scopes[u], self.scopes[v]), (1, self.scopes[v], self.scopes[u])]
        side, small, large = min(pairs, key=lambda pair: size(pair[1]))
        return any(self.sides[1 - side].has(large, k) for k in self.sides[side].variables(small))

    def _match(
        self, left: list[Operand], right: list[Operand]
    ) -> list[tuple[list[Operand], list[Operand]]]:
        """Split the operands into sets that share variables, one side of each a single node."""
        operands = left + right
        partners: list[list[int]] = [[] for _ in operands]
        for i, j in sorted(self._overlaps(left, right)):
            partners[i].append(len(left) + j)
            partners[len(left) + j].append(i)
        sets = []
        for i, others in enumerate(partners):
            if not others:
                sets.append(([operands[i]], []) if i < len(left) else ([], [operands[i]]))
            elif len(others) > 1 and any(len(partners[j]) > 1 for j in others):
                raise self._incompatible(left, right)
            elif i < len(left) and i == (own := partners[others[0]])[0]:
                sets.append(([operands[k] for k in own], [operands[k] for k in others]))
        return sets

    def _overlaps(self, left: list[Operand], right: list[Operand]) -> set[Pair]:
        """Return the positions of operands that share a variable.

        The largest operand of each side is never listed, so a chain takes linear time.
        """
        scopes = [[self.scopes[o.node] for o in operands] for operands in (left, right)]
        if self._is_aligned:  # both sides then usually split alike
            a, b = ({scope: i for i, scope in enumerate(own) if scope} for own in scopes)
            if a.keys() == b.keys():
                return {(i, b[scope]) for scope, i in a.items()}
        largest = [max(range(len(s)), key=[*map(size, s)].__getitem__) for s in scopes]
        owners = [
            {k: i for i, scope in enumerate(own) if i != big for k in side.variables(scope)}
            for side, own, big in zip(self.sides, scopes, largest, strict=True)
        ]
        pairs = {
            (owners[0].get(k, largest[0]), owners[1].get(k, largest[1]))
            for k in owners[0] | owners[1]
            if all(k in owners[s] or self.sides[s].has(scopes[s][largest[s]], k) for s in (0, 1))
        }
        if self._overlap(left[largest[0]].node, right[largest[1]].node):
            pairs.add((largest[0], largest[1]))
        return pairs

    def _incompatible(self, left: list[Operand], right: list[Operand]) -> IntractableError:
        first, second = (
            side.format(self.scopes[o.node] for o in operands if self.scopes[o.node])
            for side, operands in zip(self.sides, (left, right), strict=True)
        )
        return IntractableError(
            f"Cannot multiply these circuits: `a` splits its variables into {first}, but `b` "
            f"splits them into {second}. A layer-by-layer product needs compatible splits, so "
            "build both on the same variable tree. If you only need the product at given points, "
            "evaluate each circuit there and multiply the results."
        )
