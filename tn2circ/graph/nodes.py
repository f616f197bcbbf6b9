"""The nodes of a circuit's graph.

A node's value is a flat vector of units. A weight is a node with an empty
scope, and a sum fused with the product under it is one `Einsum`. Nodes with
equal operations can be computed together.
"""

import functools
import math
from collections.abc import Callable, Generator, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias

from tn2circ.leaves.base import Family, Integrand
from tn2circ.leaves.table import Formula
from tn2circ.scaled import Labels, UnitScaled

FIRST_HIDDEN = -2  # hidden legs are numbered like variables, but from here down


@dataclass(frozen=True, slots=True)
class Weight:
    """Rows `start` to `stop` of a stored matrix, or of its transpose; `index` says which."""

    store: int
    group: int
    start: int
    stop: int
    num_columns: int
    transposed: bool = False

    @property
    def num_units(self) -> int:
        return (self.stop - self.start) * self.num_columns


@dataclass(frozen=True, slots=True)
class Ones:
    """A vector of ones: what an indicator becomes when its variable is summed out."""

    num_units: int


@dataclass(frozen=True, slots=True)
class Identity:
    """An identity matrix."""

    size: int

    @property
    def num_units(self) -> int:
        return self.size**2


@dataclass(frozen=True, slots=True)
class Scale:
    """The product of the scales of the stores from `store` on, each raised to its power."""

    store: int
    powers: tuple[float, ...]
    num_units: ClassVar[int] = 1


class Elementwise:
    """A function of each unit of an input, none of whose variables is to be integrated.

    Attributes:
        is_holomorphic: if not, its values are real.
        sign: of its values at real inputs; "kept" if they are non-negative where those are.
    """

    num_units: int
    is_holomorphic: ClassVar[bool] = False
    sign: ClassVar[Literal["non-negative", "kept", "any"]] = "non-negative"

    def at(self, base: UnitScaled) -> UnitScaled:
        raise NotImplementedError

    def gradient(self, base: UnitScaled) -> UnitScaled:
        """Return the factor that takes an adjoint of the values to one of `base`."""
        raise NotImplementedError


@dataclass(frozen=True, slots=True)
class Power(Elementwise):
    """The absolute values to a power. A zero stays zero."""

    exponent: float
    num_units: int

    def at(self, base: UnitScaled) -> UnitScaled:
        return base.abs_power(self.exponent)

    def gradient(self, base: UnitScaled) -> UnitScaled:
        return base.abs_power(self.exponent - 1) * UnitScaled.of(
            self.exponent * base.mantissa.sgn()
        )


@dataclass(frozen=True, slots=True)
class Tabulated:
    """The table (state, unit) of a family of discrete leaves, whose parameters are the inputs."""

    family: Formula

    @property
    def num_units(self) -> int:
        return self.family.num_states * self.family.num_units


class Partial(NamedTuple):
    """How rows hold evidence that may differ between them.

    The first `first` columns are the variables, with NaN for a missing one. Then come
    `width` columns for each variable, which may be none: a weight for each of its states, or
    with `has_box`, for a continuous variable, the interval to integrate over.
    """

    first: int
    width: int = 0
    has_box: bool = False


@dataclass(frozen=True, slots=True)
class OneHot:
    """The indicators of the states of variable `index`; with `evidence`, their weights."""

    num_units: int
    evidence: Partial | None = None


@dataclass(frozen=True, slots=True)
class Density:
    """The outer product of continuous leaves of variable `index`, or its integral.

    The inputs are the parameters of each family in turn. With
    `evidence`, it is integrated in the rows that miss the variable.
    """

    families: tuple[Family, ...]
    is_integrated: bool = False
    evidence: Partial | None = None

    @property
    def num_units(self) -> int:
        return math.prod([family.num_units for family in self.families])

    @property
    def integrand(self) -> type[Integrand]:
        return self.families[0].integrand


@dataclass(frozen=True, slots=True)
class Einsum:
    """A contraction of the inputs, each unflattened by its labels and perhaps conjugated.

    No label is twice in one place, and each is in at least two places.
    """

    inputs: tuple[Labels, ...]
    output: Labels
    sizes: Labels
    conjugated: tuple[bool, ...]
    num_units: int = field(init=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "num_units", math.prod(self.sizes[k] for k in self.output))


@dataclass(frozen=True, slots=True)
class Add:
    """The sum of equally wide inputs."""

    num_units: int


@dataclass(frozen=True, slots=True)
class Concat:
    """The inputs' units, one after another. No circuit has one: only a query's own graph.

    An input of width 0 gives no units, and only has to be computed first.
    """

    widths: tuple[int, ...]

    @property
    def num_units(self) -> int:
        return sum(self.widths)


class Node(NamedTuple):
    op: Any  # one of the classes above; the planner adds a few of its own
    inputs: tuple[int, ...] = ()
    index: int = -1  # type: ignore[assignment]

    @property
    def variable(self) -> int | None:
        """The variable that this node reads, if it is a leaf."""
        kind = type(self.op)
        is_leaf = kind is OneHot or (kind is Density and not self.op.is_integrated)
        return self.index if is_leaf else None


Graph: TypeAlias = Sequence[Node]  # inputs come before their consumers, and the output is last


class Operand(NamedTuple):
    """One input of an `Einsum` node."""

    node: int
    labels: Labels
    is_conjugated: bool = False


# A long chain has few different operations. Shared, they are made, and compared, much faster.
_einsum = functools.lru_cache(4096)(Einsum)


def operands_of(node: Node) -> list[Operand]:
    return list(map(Operand, node.inputs, node.op.inputs, node.op.conjugated))


def einsum_node(operands: Sequence[Operand], output: Labels, sizes: Sequence[int]) -> Node:
    nodes, labels, conjugated = zip(*operands, strict=True)
    return Node(_einsum(labels, output, tuple(sizes), conjugated), nodes)


def scaled_node(vector: int, scalar: int, width: int) -> Node:
    return einsum_node([Operand(vector, (0,)), Operand(scalar, ())], (0,), (width,))


def adjoint_node(node: Node, position: int, above: int | None) -> Node:
    """Return the adjoint of an einsum's input, without conjugation, given that of its output.

    An adjoint of None is the number 1, and then the einsum must have other inputs.
    """
    operands = operands_of(node)
    labels = operands.pop(position).labels
    factors = operands if above is None else [Operand(above, node.op.output), *operands]
    return einsum_node(factors, labels, node.op.sizes)


def long_labels(labels: Iterable[int], sizes: Sequence[int]) -> Labels:
    """Return the labels whose size is not 1."""
    return tuple([k for k in labels if sizes[k] > 1])


def joint_labels(operands: Sequence[Operand]) -> Labels:
    """Return the labels of all operands, each once, in order."""
    return tuple({label: None for operand in operands for label in operand.labels})


def group(operands: Sequence[Operand], sizes: Labels) -> tuple[Node, Labels]:
    """Return the node of the bare product of some operands, and the labels that it has for them."""
    labels = joint_labels(operands)
    local = [o._replace(labels=tuple(map(labels.index, o.labels))) for o in operands]
    return einsum_node(local, tuple(range(len(labels))), [sizes[k] for k in labels]), labels


def append(nodes: list[Node], node: Node) -> int:
    nodes.append(node)
    return len(nodes) - 1


def extend(nodes: list[Node], graph: Graph) -> None:
    """Add the nodes of another graph."""
    first = len(nodes)
    nodes += [Node(op, tuple([k + first for k in inputs]), index) for op, inputs, index in graph]


def rewrite(graph: Graph, nodes: list[Node], replace: Callable[[int, Node], Node | int]) -> int:
    """Add a graph's nodes to `nodes` as `replace` gives them, and return the output's number.

    `replace` gets a node's number in the graph, and the node with its inputs' new numbers. It may
    append other nodes, and returns the node to append, or the number of one that stands for it.
    """
    numbers: list[int] = []
    for number, node in enumerate(graph):
        if node.inputs:
            node = Node(node.op, tuple(map(numbers.__getitem__, node.inputs)), node.index)
        new = replace(number, node)
        numbers.append(append(nodes, new) if isinstance(new, Node) else new)
    return numbers[-1]


def prune(nodes: Graph, root: int, priority: Callable[[int], int] | None = None) -> list[Node]:
    """Return the graph of `root` alone, depth first, with inputs in order or by `priority`."""
    kept: list[Node] = []
    numbers: dict[int, int] = {}
    stack = [root]
    while stack:
        if (number := stack.pop()) < 0:  # its inputs are done
            op, inputs, index = nodes[~number]
            numbers[~number] = len(kept)
            kept.append(Node(op, tuple(map(numbers.__getitem__, inputs)), index))
        elif number in numbers:
            continue
        elif inputs := nodes[number].inputs:
            stack.append(~number)
            last_first = inputs[::-1]
            stack += sorted(last_first, key=priority) if priority else last_first
        else:
            numbers[number] = len(kept)
            kept.append(nodes[number])
    return kept


def has_variables(graph: Graph) -> list[bool]:
    """Return for each node whether it, or any node below it, reads a variable."""
    found: list[bool] = []
    for node in graph:
        found.append(any(map(found.__getitem__, node.inputs)) or node.variable is not None)
    return found


def recurse(function: Callable[[Any], Generator[Any, int, int]], argument: Hashable) -> int:
    """Run a memoised recursion at any depth: `function` yields arguments and gets results."""
    results: dict[Hashable, int] = {}
    stack, result = [(argument, function(argument))], None
    while stack:
        try:
            wanted = stack[-1][1].send(result)  # type: ignore[arg-type]
        except StopIteration as finished:
            result = results[stack.pop()[0]] = finished.value
        else:
            if (result := results.get(wanted)) is None:
                stack.append((wanted, function(wanted)))
    return results[argument]
