"""Rewrites that make a graph cheaper to run, before it is planned."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tn2circ.graph.narrowing import MAX_ALIKE, narrow
from tn2circ.graph.nodes import (
    Add,
    Density,
    Einsum,
    Graph,
    Node,
    OneHot,
    Ones,
    Operand,
    Weight,
    append,
    einsum_node,
    operands_of,
    prune,
    rewrite,
    scaled_node,
)
from tn2circ.graph.transfers import balanced
from tn2circ.scaled import Labels

_MIN_STATES_TO_PICK = 16  # below this, a product with the one-hot vector beats a copy per row


@dataclass(frozen=True, slots=True)
class Pick:
    """The slice of a shared input, (before, state, after), at the state of variable `index`."""

    shape: tuple[int, int, int]

    @property
    def num_units(self) -> int:
        return self.shape[0] * self.shape[2]


@dataclass(frozen=True, slots=True)
class Choose:
    """The first input in the rows that observe variable `index`, and else the shared second."""

    num_units: int


@dataclass(frozen=True, slots=True)
class Joint:
    """The elementwise product of `count` like, observed densities, taken as a sum of logarithms.

    Its `index` is the tuple of their variables, and its inputs are all their parameters.
    """

    density: Density
    count: int

    @property
    def num_units(self) -> int:
        return self.density.num_units


@dataclass(frozen=True, slots=True)
class Subcircuit:
    """A long chain, for which `start(snapshot, x)` gives a job of its own."""

    start: Callable[..., Any]
    num_units: int
    num_sites: int
    stores: frozenset[int]


class Effect:
    """An operation that computes itself, for each row, and has no gradient."""

    num_units = 1

    def compute(self, run: Any, inputs: list[Any]) -> Any:
        raise NotImplementedError


class EachRow(Effect):
    """The number 1, which gives rows to a product with it."""

    def compute(self, run: Any, inputs: list[Any]) -> Any:
        return run.tier.numbers.of_bits(run.x.new_ones(1, len(run.x), 1, dtype=run.tier.dtype))


def reads_rows(node: Node) -> bool:
    return isinstance(node.op, (Pick, Joint, Subcircuit, Effect)) or node.variable is not None


def is_effect(node: Node) -> bool:
    return isinstance(node.op, Effect)


def simplify(graph: Graph, keeps_indicators: bool, varies: Callable[[Node], bool]) -> list[Node]:
    """Return an equal graph that gathers, and whose einsums have two to a few operands.

    With `keeps_indicators`, those that some rows miss stay as they are, to take adjoints.
    `varies` says whether a node differs by row, whatever its inputs.
    """
    nodes: list[Node] = []
    has_rows: list[bool] = []
    shared: dict[Node, int] = {}  # where weights are tied, many of these are the same

    def add(node: Node) -> int:
        is_varying = any(map(has_rows.__getitem__, node.inputs)) or varies(node)
        if not is_varying and (known := shared.setdefault(node, len(nodes))) < len(nodes):
            return known
        has_rows.append(is_varying)
        return append(nodes, node)

    def spread(term: int, width: int) -> int:
        return add(scaled_node(term, add(Node(EachRow())), width))

    def join(operands: list[Operand]) -> list[Operand]:
        alike: dict[object, list[Operand]] = {}
        for position, operand in enumerate(operands):
            op, inputs, _ = nodes[operand.node]
            is_log = isinstance(op, Density) and op.integrand.is_log
            is_observed = is_log and not (op.is_integrated or op.evidence)
            key = (op, operand.labels, *(nodes[k].op for k in inputs)) if is_observed else position
            alike.setdefault(key, []).append(operand)
        for own in alike.values():
            if len(leaves := [nodes[operand.node] for operand in own]) > 1:
                inputs = tuple([k for leaf in leaves for k in leaf.inputs])
                variables: Any = tuple([leaf.index for leaf in leaves])
                joint = add(Node(Joint(leaves[0].op, len(leaves)), inputs, variables))
                own[:] = [Operand(joint, own[0].labels)]
        return [operand for own in alike.values() for operand in own]

    def gather(operands: list[Operand], output: Labels, sizes: Labels) -> list[Operand]:
        per_row = [operand for operand in operands if has_rows[operand.node]]
        for indicator in per_row:
            leaf, label = nodes[indicator.node], indicator.labels
            if not isinstance(leaf.op, OneHot) or len(label) != 1 or label[0] in output:
                continue
            if leaf.op.evidence:
                continue
            is_worthwhile = len(per_row) == 1 or leaf.op.num_units >= _MIN_STATES_TO_PICK
            if is_worthwhile and sum(label[0] in operand.labels for operand in per_row) == 1:
                others = [operand for operand in operands if operand is not indicator]
                return [
                    pick(o, label[0], leaf, sizes) if label[0] in o.labels else o for o in others
                ]
        return operands

    def choose(operands: list[Operand], output: Labels, sizes: Labels) -> int | None:
        """Return a leaf's layer as a choice between its observed and its summed form."""
        per_row = [operand for operand in operands if has_rows[operand.node]]
        if keeps_indicators or len(per_row) != 1:
            return None
        (op, _, variable), labels = nodes[per_row[0].node], per_row[0].labels
        if not (isinstance(op, OneHot) and op.evidence and not op.evidence.width):
            return None
        if op.num_units < _MIN_STATES_TO_PICK or labels[0] in output:
            return None
        others = [operand for operand in operands if operand is not per_row[0]]
        observed, summed = (
            [*others, Operand(add(leaf), labels)]
            for leaf in (Node(OneHot(op.num_units), (), variable), Node(Ones(op.num_units)))
        )
        forms = gather(observed, output, sizes), drop_ones(summed, output)
        inputs = tuple([contract(form, output, sizes) for form in forms])
        return add(Node(Choose(nodes[inputs[0]].op.num_units), inputs, variable))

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

    def replace(_: int, node: Node) -> int:
        if isinstance(op := node.op, Add) and any([has_rows[k] for k in node.inputs]):
            terms = [k if has_rows[k] else spread(k, op.num_units) for k in node.inputs]
            node = Node(op, tuple(terms))
        if not isinstance(op, Einsum):
            return add(node)
        kinds = {type(nodes[k].op) for k in node.inputs}
        if 1 < len(node.inputs) <= MAX_ALIKE and kinds.isdisjoint((OneHot, Ones, Density)):
            return add(node)
        operands = join(operands_of(node)) if Density in kinds else operands_of(node)
        operands = narrow(operands, op.sizes, add)
        if (choice := choose(operands, op.output, op.sizes)) is not None:
            return choice
        operands = drop_ones(gather(operands, op.output, op.sizes), op.output)
        return contract(operands, op.output, op.sizes)

    root = rewrite(balanced(graph, varies), nodes, replace)
    if isinstance(nodes[root].op, Weight):  # a plan's output must be a step of its own
        root = add(scaled_node(root, add(Node(Ones(1))), nodes[root].op.num_units))
    return prune(nodes, root)
