"""A graph that visits a mass's variables in turn, as drawing them one by one needs.

The mass is linear in the leaves of each variable, so their adjoints give its density, with
earlier variables at their drawn values and later ones summed out. A node's adjoint is made
where a run of its variables starts, and its value again where that run ends. In a structured
graph each scope is one run, so the whole sweep costs about three evaluations.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from tn2circ.graph.nodes import (
    Add,
    Graph,
    Node,
    Ones,
    Operand,
    append,
    einsum_node,
    group,
    long_labels,
    operands_of,
    prune,
)
from tn2circ.graph.scopes import Scopes, size
from tn2circ.scaled import Labels

# A node's value as the Kronecker product of these nodes. Once its variables are drawn, the
# factors of a product of circuits come apart again, and each sends only its own vector.
Pieces = list[int]


def in_sweep_order(graph: Graph, variables: Collection[int]) -> list[Node]:
    """Return the graph with the largest input of each node first.

    Adjoints down that path then depend on no draw, so that all draws share them.
    """
    scopes = Scopes(graph, variables)
    return prune(graph, len(graph) - 1, lambda number: size(scopes[number]))


class Sweep:
    """Adds the adjoints and new values of a graph's nodes to `nodes`, their first values.

    If it `forgets`, the first values inside subtrees of about the root of all variables are made
    again when their turn comes, so that a row need not hold them all.

    Attributes:
        indicators: the added nodes that are known to be one-hot.
    """

    def __init__(
        self, graph: Graph, nodes: list[Node], variables: Collection[int], forgets: bool = False
    ) -> None:
        self._block_size = 2 * math.isqrt(len(variables)) * forgets
        self.nodes, self.indicators = nodes, set[int]()
        self._graph, self._scopes = graph, Scopes(graph, variables)
        self._values: dict[int, Pieces] = {}
        self._reals, self._pieces, self._conjugates = (
            set[int](),
            dict[Node, int](),
            dict[int, int](),
        )
        self._adjoints = {len(graph) - 1: append(nodes, Node(Ones(1)))}
        self._uses: dict[int, list[tuple[int, int]]] = defaultdict(list)
        for number, node in enumerate(graph):
            for position, k in enumerate(node.inputs):
                self._uses[k].append((number, position))

    def run(self, draw: Callable[[list[int], list[int]], list[Pieces]]) -> None:
        """Call `draw` with each variable's leaves and their adjoints. It returns real values."""
        starts, ends = defaultdict(list), defaultdict(list)
        for number, scope in enumerate(self._scopes):
            for start, stop in zip(scope[::2], scope[1::2], strict=True):
                starts[start].append(number)
                ends[stop - 1].append(number)
        fresh_until = 0
        for turn in range(len(starts)):
            scopes = [self._scopes[k] for k in starts[turn]]
            stops = [s[1] for s in scopes if len(s) == 2 and 8 < size(s) <= self._block_size]
            if stops and turn >= fresh_until:
                fresh_until = max(stops)
                self._repeat(
                    [k for t in range(turn, fresh_until) for k in starts[t]], turn, fresh_until
                )
            for number in reversed(starts[turn]):
                if uses := self._uses.get(number):
                    self._adjoints[number] = self.total([self._adjoint(*use) for use in uses])
            leaves = [k for k in starts[turn] if self._graph[k].variable is not None]
            values = draw(leaves, [self._adjoints[k] for k in leaves])
            self._values.update(zip(leaves, values, strict=True))
            self._reals.update(*values)
            for number in ends[turn]:
                if self._graph[number].variable is None:
                    self._values[number] = self._value(number)

    def total(self, terms: Sequence[int]) -> int:
        if len(terms) == 1:
            return terms[0]
        return append(self.nodes, Node(Add(self._width(terms[0])), tuple(terms)))

    def _repeat(self, numbers: list[int], start: int, stop: int) -> None:
        """Give new nodes to the first values of those whose variables all lie in this range."""
        for number in sorted(set(numbers)):
            if start <= self._scopes[number][0] and self._scopes[number][-1] <= stop:
                node = self.nodes[number]
                inputs = tuple([self._values.get(k, [k])[0] for k in node.inputs])
                self._values[number] = [append(self.nodes, node._replace(inputs=inputs))]

    def _adjoint(self, parent: int, position: int) -> int:
        op = self._graph[parent].op
        if isinstance(op, Add):
            return self._adjoints[parent]
        operands = operands_of(self._graph[parent])
        child = operands.pop(position)
        others = [part for operand in operands for part in self._split(operand, op.sizes)]
        factors = [Operand(self._adjoints[parent], op.output), *others]
        return append(self.nodes, einsum_node(factors, child.labels, op.sizes))

    def _value(self, number: int) -> Pieces:
        op, inputs, _ = self._graph[number]
        if isinstance(op, Add):
            return [self.total([self._join(self._values.get(k, [k])) for k in inputs])]
        operands = [p for o in operands_of(self._graph[number]) for p in self._split(o, op.sizes)]
        operands, output, sizes = self._copy_indicators(
            operands, long_labels(op.output, op.sizes), op.sizes
        )
        return [self._piece(part, labels, sizes) for part, labels in _components(operands, output)]

    def _piece(self, operands: list[Operand], output: Labels, sizes: Labels) -> int:
        """Add an einsum. The second factor of a square is only the conjugate of the first."""
        if operands == [Operand(operands[0].node, output)]:
            return operands[0].node
        node, labels = group(operands, sizes)
        op = replace(node.op, output=tuple(map(labels.index, output)))
        flipped = tuple([o.is_conjugated == (o.node in self._reals) for o in operands])
        if (twin := self._pieces.get(Node(replace(op, conjugated=flipped), node.inputs))) is None:
            self._pieces[node := Node(op, node.inputs)] = len(self.nodes)
        else:
            self._conjugates[len(self.nodes)] = twin
            node = einsum_node([Operand(twin, (0,), True)], (0,), (op.num_units,))
        return append(self.nodes, node)

    def _split(self, operand: Operand, sizes: Labels) -> list[Operand]:
        """Return an operand as its pieces, if their sizes divide its labels between them."""
        pieces = self._values.get(operand.node, [operand.node])
        labels = long_labels(operand.labels, sizes)
        stops = {
            math.prod(sizes[k] for k in labels[:stop]): stop for stop in range(len(labels) + 1)
        }
        parts, start, done = [], 0, 1
        for piece in pieces:
            if (stop := stops.get(done := done * self._width(piece))) is None:
                return [Operand(self._join(pieces), labels, operand.is_conjugated)]
            is_conjugated = operand.is_conjugated != (piece in self._conjugates)
            parts.append(
                Operand(self._conjugates.get(piece, piece), labels[start:stop], is_conjugated)
            )
            start = stop
        return parts

    def _join(self, pieces: Pieces) -> int:
        if len(pieces) == 1:
            return pieces[0]
        factors = [Operand(piece, (k,)) for k, piece in enumerate(pieces)]
        widths = [self._width(piece) for piece in pieces]
        return append(self.nodes, einsum_node(factors, tuple(range(len(pieces))), widths))

    def _copy_indicators(
        self, operands: list[Operand], output: Labels, sizes: Labels
    ) -> tuple[list[Operand], Labels, Labels]:
        """Give each place that reads a one-hot vector its own copy, so that none are linked."""
        chosen = {
            o.labels[0]: o for o in operands if o.node in self.indicators and len(o.labels) == 1
        }
        copies, all_sizes = list[Operand](), list(sizes)

        def own(label: int) -> int:
            if label not in chosen:
                return label
            copies.append(Operand(chosen[label].node, (len(all_sizes),)))
            all_sizes.append(sizes[label])
            return len(all_sizes) - 1

        others = [o for o in operands if not any(o is kept for kept in chosen.values())]
        others = [o._replace(labels=tuple(map(own, o.labels))) for o in others]
        output = tuple(map(own, output))
        return others + copies, output, tuple(all_sizes)

    def _width(self, number: int) -> int:
        return self.nodes[number].op.num_units


def _components(operands: list[Operand], output: Labels) -> list[tuple[list[Operand], Labels]]:
    """Return sets of operands that share no label, each with its consecutive part of the output."""
    sets: list[set[int]] = []
    for operand in operands:
        linked = [own for own in sets if not own.isdisjoint(operand.labels)]
        sets = [own for own in sets if own not in linked]
        sets.append(set(operand.labels).union(*linked))
    parts = [(own, tuple([k for k in output if k in own])) for own in sets]
    parts = sorted([part for part in parts if part[1]], key=lambda part: output.index(part[1][0]))
    if len(parts) < 2 or sum([labels for _, labels in parts], ()) != output:
        return [(operands, output)]
    later = [([o for o in operands if own & {*o.labels}], labels) for own, labels in parts[1:]]
    first = [o for o in operands if not any(o in part for part, _ in later)]  # with all scalars
    return [(first, parts[0][1]), *later]
