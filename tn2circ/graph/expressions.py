"""Circuits as the results of operators, whose graphs are built only when asked for."""

import functools
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Any, TypeVar

from tn2circ.graph import product
from tn2circ.graph.lowering import declare
from tn2circ.graph.nodes import (
    Add,
    Density,
    Einsum,
    Elementwise,
    Graph,
    Node,
    OneHot,
    Ones,
    Operand,
    Partial,
    Power,
    Scale,
    Weight,
    append,
    einsum_node,
    extend,
    scaled_node,
)
from tn2circ.graph.refinement import refine
from tn2circ.graph.rerooting import reroot
from tn2circ.graph.scopes import Structure
from tn2circ.graph.smoothing import common_ones, smooth
from tn2circ.limits import collector_paused

T = TypeVar("T")


class Expression:
    """The structure of a circuit, without its numbers.

    Attributes:
        num_states: for each variable in scope, its number of states, or 0 if continuous.
        hidden: for each hidden leg, by its negative number, its size.
        columns: the variables of the circuits that this one was made from.
        powers: for each store of parameters, how many times its scale is a factor.
        is_mass: whether it is real and non-negative by construction, though its terms may not be.
    """

    num_states: dict[int, int]
    hidden: Mapping[int, int] = MappingProxyType({})
    columns: frozenset[int]
    num_outputs: int
    powers: tuple[float, ...]
    is_mass = False
    operands: tuple["Expression", ...] = ()

    def __init__(self, operand: "Expression") -> None:
        """Start as an operator on one circuit, which changes nothing."""
        self.operands, self.is_mass = (operand,), operand.is_mass
        self.num_states, self.columns = operand.num_states, operand.columns
        self.num_outputs, self.powers = operand.num_outputs, operand.powers
        self.hidden = dict(operand.hidden)

    @property
    def operand(self) -> "Expression":
        """Of an operator that takes one."""
        return self.operands[0]

    def build(self, within: frozenset[int] | None) -> Graph:
        """Return a graph in which products are multiplied out over these variables, or all."""
        return self.operand.graph_within(within)

    @property
    def graph(self) -> Graph:
        """The graph with every product multiplied out."""
        return self.memo("graph", lambda: self.build(None))

    @property
    def structure(self) -> Structure:
        return self.memo("structure", lambda: Structure(self.graph))

    @property
    def integration_fault(self) -> str | None:
        """Why this cannot be integrated or multiplied; operators keep that ability."""
        return None

    def memo(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Return something that depends on the structure alone, computing it once."""
        known = self.__dict__.setdefault("_memo", {})
        if key not in known:
            with collector_paused():
                known[key] = compute()
        return known[key]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "_memo"}

    def graph_within(self, within: frozenset[int] | None) -> Graph:
        """Return `build(within)`, from the cache if that is the whole graph."""
        return self.graph if within is None else self.build(within)

    def _combine(self, *operands: "Expression") -> None:
        self.operands, num_states = operands, dict[int, int]()
        for operand in operands:
            for variable, count in operand.num_states.items():
                declare(num_states, variable, count)
        self.num_states = dict(sorted(num_states.items()))
        self.columns = frozenset().union(*(operand.columns for operand in operands))
        self.is_mass = all([operand.is_mass for operand in operands])


class Base(Expression):
    """A circuit as it was built, on one store."""

    def __init__(self, nodes: Graph, num_states: dict[int, int]) -> None:
        self._nodes = nodes
        self.hidden = {k: n for k, n in num_states.items() if k < 0}
        num_states = {k: n for k, n in num_states.items() if k >= 0}
        self.num_states, self.columns = dict(sorted(num_states.items())), frozenset(num_states)
        self.num_outputs, self.powers = nodes[-1].op.num_units, (1,)

    def build(self, within: frozenset[int] | None) -> Graph:
        return self._nodes

    @property
    def integration_fault(self) -> str | None:
        return self.structure.integration_fault


class Product(Expression):
    def __init__(self, a: Expression, b: Expression) -> None:
        self._combine(a, b)
        self.num_outputs, self.powers = a.num_outputs * b.num_outputs, a.powers + b.powers
        self.hidden = {**a.hidden, **{k - len(a.hidden): n for k, n in b.hidden.items()}}

    def build(self, within: frozenset[int] | None) -> Graph:
        a, b = self.operands
        first, second = a.graph_within(within), b.graph_within(within)
        return product.multiply(first, renumber(second, len(a.powers), len(a.hidden)), within)


class Total(Expression):
    """The sum of equally wide operands. Each keeps its own scale, as a node."""

    def __init__(self, *operands: Expression) -> None:
        self._combine(*operands)
        self.num_outputs = operands[0].num_outputs
        self.powers = (0,) * sum(len(operand.powers) for operand in operands)

    def build(self, within: frozenset[int] | None) -> Graph:
        nodes, terms, store, width = list[Node](), list[int](), 0, self.num_outputs
        ones = functools.cache(lambda: self._ones(within))
        for operand in self.operands:
            graph = operand.graph_within(within)
            if missing := self._missing(operand, within):
                graph = smooth(graph, ones(), missing, within)
            extend(nodes, renumber(graph, store, 0))
            term, scale = len(nodes) - 1, append(nodes, Node(Scale(store, operand.powers)))
            terms.append(append(nodes, scaled_node(term, scale, width)))
            store += len(operand.powers)
        nodes.append(Node(Add(width), tuple(terms)))
        return refine(nodes) if within is None else nodes

    def _missing(self, operand: Expression, within: frozenset[int] | None) -> dict[int, int]:
        """Return the discrete variables over which a term needs the constant 1."""
        lacking = self.num_states.keys() - operand.num_states.keys()
        lacking = lacking if within is None else lacking & within
        return {k: self.num_states[k] for k in sorted(lacking) if self.num_states[k]}

    def _ones(self, within: frozenset[int] | None) -> Graph | None:
        if self.integration_fault:
            return None
        return common_ones([o.structure.tree() for o in self.operands], self.num_states, within)

    @property
    def integration_fault(self) -> str | None:
        for operand in self.operands:
            for variable in self.num_states.keys() - operand.num_states.keys():
                if not self.num_states[variable]:
                    return (
                        f"it is not smooth: only some of its terms have the continuous variable "
                        f"{variable}. Give all terms of a sum the same continuous variables"
                    )
        return next(filter(None, [operand.integration_fault for operand in self.operands]), None)


class Reciprocal(Expression):
    """One over a positive circuit without variables."""

    def __init__(self, operand: Expression) -> None:
        super().__init__(operand)
        self.powers = tuple(-power for power in operand.powers)

    def build(self, within: frozenset[int] | None) -> Graph:
        graph = self.operand.build(frozenset())
        return [*graph, Node(Power(-1.0, self.num_outputs), (len(graph) - 1,))]


class Mass(Expression):
    """A circuit that its maker knows to be real and non-negative."""

    def __init__(self, operand: Expression) -> None:
        super().__init__(operand)
        self.is_mass = True

    @property
    def structure(self) -> Structure:
        return self.operand.structure


class Square(Expression):
    def __init__(self, operand: Expression) -> None:
        super().__init__(operand)
        self.num_outputs, self.powers = 1, tuple(2 * power for power in operand.powers)
        self.hidden, self.is_mass = {}, True

    def build(self, within: frozenset[int] | None) -> Graph:
        graph = product.square(self.operand.graph_within(within), within)
        return _integrate_all(graph, self.operand.hidden)


class Conjugate(Expression):
    def build(self, within: frozenset[int] | None) -> Graph:
        graph, is_stored = self.operand.graph_within(within), list[bool]()
        if within == frozenset() and not self.hidden:  # as it is, a chain keeps its kernels
            output = [Operand(len(graph) - 1, (0,), is_conjugated=True)]
            return [*graph, einsum_node(output, (0,), (self.num_outputs,))]
        for op, inputs, _ in graph:  # a holomorphic function of a weight is flipped like a weight
            is_function = isinstance(op, Elementwise) and op.is_holomorphic
            is_stored.append(type(op) is Weight or (is_function and is_stored[inputs[0]]))

        @functools.cache
        def flip(op: Einsum, is_weight: tuple[bool, ...]) -> Einsum:
            return replace(op, conjugated=tuple(map(bool.__xor__, op.conjugated, is_weight)))

        return [
            node._replace(op=flip(node.op, tuple([is_stored[k] for k in node.inputs])))
            if isinstance(node.op, Einsum)
            else node
            for node in graph
        ]

    @property
    def integration_fault(self) -> str | None:
        return self.operand.integration_fault


class Integral(Expression):
    def __init__(self, operand: Expression, variables: frozenset[int]) -> None:
        super().__init__(operand)
        self.variables = variables
        self.num_states = {k: n for k, n in operand.num_states.items() if k not in variables}

    def build(self, within: frozenset[int] | None) -> Graph:
        within = within | self.variables if within is not None and self.num_states else None
        return _integrate_all(self.operand.graph_within(within), self.variables)


class Marginal(Expression):
    """A circuit or its square, summed over whatever each row leaves open.

    Args:
        integrated: the variables that no row says anything about.
        mixed: the others that are not plainly observed in every row.
    """

    def __init__(
        self,
        operand: Expression,
        is_squared: bool,
        integrated: frozenset[int],
        mixed: frozenset[int],
        evidence: Partial,
    ) -> None:
        super().__init__(operand)
        self.is_squared, self.evidence = is_squared, evidence
        self.integrated, self.mixed = integrated.union(operand.hidden), mixed
        self.hidden, self.is_mass = {}, is_squared or operand.is_mass
        self.is_all_mixed = len(mixed) == len(operand.num_states)
        self.num_states = {k: n for k, n in operand.num_states.items() if k not in integrated}
        self.num_outputs = 1

    def build(self, within: frozenset[int] | None) -> Graph:
        return self.apply_evidence(self.mass_graph())

    def mass_graph(self) -> Graph:
        """Return the mass, multiplied out over the open variables, whose leaves are untouched."""
        open_variables = self.integrated | self.mixed
        graph = reroot(self.operand.build(open_variables), self.integrated, self.mixed)
        if self.is_squared:
            graph = _integrate_all(product.square(graph, open_variables), self.operand.hidden)
        return graph

    def apply_evidence(self, graph: Graph) -> list[Node]:
        weigh = functools.cache(lambda op: replace(op, evidence=self.evidence))

        def leaf(node: Node) -> Node:
            if node.index in self.integrated:
                return _integrate(node)
            return node._replace(op=weigh(node.op)) if node.index in self.mixed else node

        return [node if node.variable is None else leaf(node) for node in graph]


def renumber(graph: Graph, num_stores: int, num_hidden: int) -> Graph:
    """Return the graph with its stores and hidden legs numbered after so many others."""
    move = functools.cache(lambda op: replace(op, store=op.store + num_stores))

    def moved(node: Node) -> Node:
        if isinstance(node.op, (Weight, Scale)):
            return Node(move(node.op), (), node.index)
        is_hidden = isinstance(node.op, OneHot) and node.index < 0
        return node._replace(index=node.index - num_hidden) if is_hidden else node

    return list(map(moved, graph))


def _integrate_all(graph: Graph, variables: Collection[int]) -> Graph:
    if not variables:
        return graph
    return [_integrate(node) if node.variable in variables else node for node in graph]


@functools.lru_cache(1024)
def _ones(num_units: int) -> Node:
    return Node(Ones(num_units))


def _integrate(leaf: Node) -> Node:
    if isinstance(leaf.op, OneHot):
        return _ones(leaf.op.num_units)
    assert isinstance(leaf.op, Density)
    return Node(replace(leaf.op, is_integrated=True), leaf.inputs)
