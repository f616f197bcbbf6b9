"""Rewrites that make a graph cheaper to run, before it is planned."""

import math
from dataclasses import dataclass

from tn2circ.graph.nodes import (
    Einsum,
    Graph,
    Node,
    OneHot,
    Ones,
    Operand,
    append,
    einsum_node,
    operands_of,
    prune,
)
from tn2circ.scaled import Labels

_MAX_ALIKE = 4  # a wider elementwise product becomes a tree, whose levels are folded
_MIN_STATES_TO_PICK = 16  # below this, a product with the one-hot vector beats a copy per row


@dataclass(frozen=True, slots=True)
class Pick:
    """The slice of a shared input, (before, state, after), at the state of variable `index`."""

    shape: tuple[int, int, int]

    @property
    def num_units(self) -> int:
        return self.shape[0] * self.shape[2]


def simplify(graph: Graph) -> list[Node]:
    """Return an equal graph that gathers, and whose einsums have two to a few operands."""
    nodes: list[Node] = []
    has_rows: list[bool] = []

    def add(node: Node) -> int:
        reads_x = node.variable is not None or isinstance(node.op, Pick)
        has_rows.append(reads_x or any([has_rows[k] for k in node.inputs]))
        return append(nodes, node)

    def narrow(operands: list[Operand], sizes: Labels) -> list[Operand]:
        alike: dict[Labels, list[Operand]] = {}
        for operand in operands:
            alike.setdefault(tuple(k for k in operand.labels if sizes[k] > 1), []).append(operand)
        for labels, group in alike.items():
            width = [math.prod(sizes[k] for k in labels)]
            while len(group) > _MAX_ALIKE:
                flat = [operand._replace(labels=(0,)) for operand in group]
                parts = [flat[k : k + _MAX_ALIKE] for k in range(0, len(flat), _MAX_ALIKE)]
                group[:] = [Operand(contract(part, (0,), (*width,)), labels) for part in parts]
        return [operand for group in alike.values() for operand in group]

    def gather(operands: list[Operand], output: Labels, sizes: Labels) -> list[Operand]:
        per_row = [operand for operand in operands if has_rows[operand.node]]
        for indicator in per_row:
            leaf, label = nodes[indicator.node], indicator.labels
            if not isinstance(leaf.op, OneHot) or len(label) != 1 or label[0] in output:
                continue
            is_worthwhile = len(per_row) == 1 or leaf.op.num_units >= _MIN_STATES_TO_PICK
            if is_worthwhile and sum(label[0] in operand.labels for operand in per_row) == 1:
                others = [operand for operand in operands if operand is not indicator]
                return [
                    pick(o, label[0], leaf, sizes) if label[0] in o.labels else o for o in others
                ]
        return operands

    def pick(operand: Operand, label: int, leaf: Node, sizes: Labels) -> Operand:
        axis = operand.labels.index(label)
        before, after = operand.labels[:axis], operand.labels[axis + 1 :]
        extents = (math.prod(sizes[k] for k in labels) for labels in (before, (label,), after))
        picked = add(Node(Pick((*extents,)), (operand.node,), leaf.index))  # type: ignore[arg-type]
        return Operand(picked, before + after, operand.is_conjugated)

    def drop_ones(operands: list[Operand], output: Labels) -> list[Operand]:
        for ones in [operand for operand in operands if isinstance(nodes[operand.node].op, Ones)]:
            others = [operand for operand in operands if operand is not ones]
            places = [output, *(operand.labels for operand in others)]
            if others and all(sum(k in place for place in places) > 1 for k in ones.labels):
                operands = others
        return operands

    def contract(operands: list[Operand], output: Labels, sizes: Labels) -> int:
        if len(operands) == 1:
            if operands[0] == (operands[0].node, output, False):
                return operands[0].node
            operands = [*operands, Operand(add(Node(Ones(1))), ())]
        return add(einsum_node(operands, output, sizes))

    numbers: list[int] = []
    for op, inputs, index in graph:
        node = Node(op, tuple([numbers[k] for k in inputs]), index)
        if not isinstance(op, Einsum):
            numbers.append(add(node))
            continue
        operands = operands_of(node)
        if len(operands) > _MAX_ALIKE:
            operands = narrow(operands, op.sizes)
        operands = drop_ones(gather(operands, op.output, op.sizes), op.output)
        numbers.append(contract(operands, op.output, op.sizes))
    return prune(nodes, numbers[-1])
