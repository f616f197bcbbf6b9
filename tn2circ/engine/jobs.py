"""One circuit at some rows: the choice between its plan and the routes for chains."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tn2circ.engine import chain, passes
from tn2circ.engine.plan import Plan
from tn2circ.engine.posteriors import Posteriors
from tn2circ.engine.routes import Grams, Route, chain_route
from tn2circ.engine.schedule import nominal_rows
from tn2circ.engine.simplify import Subcircuit
from tn2circ.engine.store import Snapshot
from tn2circ.graph.chains import find_chains
from tn2circ.graph.expressions import Base, Expression
from tn2circ.graph.nodes import Graph, Node, Weight, prune
from tn2circ.scaled import UnitScaled
from tn2circ.scaled.floats import double


class Job:
    """The outputs of `expression`, for each row of `x`, or once if it has no variables.

    The stores whose numbers are in `frozen`, such as a constraint's, need no gradient.
    """

    def __init__(
        self,
        expression: Expression,
        snapshot: Snapshot,
        x: Tensor,
        frozen: frozenset[int] = frozenset(),
    ) -> None:
        self._expression, self._snapshot, self._frozen = expression, snapshot, frozen
        self._x = x if expression.num_states else x.new_empty(1, 0)
        self._is_double = False
        self._total: UnitScaled | None = None  # the outputs, if there are no variables
        self._traces: list[passes.Trace] | None = None

    def at(self, x: Tensor) -> "Job":
        """Return this job, with all that it has found, reading its rows from `x`."""
        job = Job.__new__(Job)
        vars(job).update(vars(self), _x=x if self._expression.num_states else self._x)
        return job

    def forward(self, expects_backward: bool = False) -> UnitScaled:
        self._traces = [] if expects_backward else None
        if self._expression.num_states:
            result, self._is_double = self._solve()
            return result
        self._total, self._is_double = self._snapshot.memo(Job, self._solve, self._expression)
        return self._total.move(torch.clone)

    def backward(self, adjoint: UnitScaled, gradients: Sequence[Tensor]) -> None:
        """Add to `gradients`, which are like the snapshot's flats, and then perhaps like `x`."""
        route = self.route
        if len(self._x) and not (route and route.backward(adjoint, gradients)):
            commit = functools.partial(passes.add_gradients, gradients)
            wants_x = len(gradients) > len(self._snapshot.flats)
            request = passes.Request(adjoint, commit, self._is_double, wants_x, self._total)
            trace = self._traces.pop() if self._traces else None
            passes.backward(self.plan(), self._snapshot, self._x, request, trace)

    def find_posteriors(self, mass: UnitScaled, result: Posteriors) -> None:
        """Fill in the posteriors of a `Marginal`'s mixed variables, given its outputs."""
        route = self.route
        inverse = UnitScaled.of(1 / mass.mantissa, -mass.exponent)
        if not (isinstance(route, Grams) and route.posteriors(inverse, result.probabilities)):
            # Moments are differences of large terms, where a mixture has negative weights.
            is_double = self._is_double or 0 in self._expression.num_states.values()
            plan = self.plan(for_posteriors=True)
            passes.backward(
                plan, self._snapshot, self._x, passes.Request(inverse, result.commit, is_double)
            )

    @property
    def route(self) -> Route | None:
        return None if self._is_double else chain_route(self._expression, self._snapshot, self._x)

    def plan(self, for_posteriors: bool = False, num_rows: int | None = None) -> Plan:
        size = nominal_rows(len(self._x) if num_rows is None else num_rows)

        def make() -> Plan:
            graph = _delegate_chains(self._expression.build(frozenset()))
            return Plan(graph, self._snapshot, size, for_posteriors, frozen=self._frozen)

        key = self._snapshot.device, size, for_posteriors, self._frozen
        return self._expression.memo(key, make)

    def _solve(self) -> tuple[UnitScaled, bool]:
        """Return the outputs, and whether they needed more precision than the model has."""
        result, expression = self._compute(), self._expression
        if not expression.is_mass:
            return result, False
        mass, dtype = result.mantissa.real, self._snapshot.dtype
        is_lost = mass < 0 if expression.num_states else mass <= 0
        if dtype != double(dtype) and is_lost.any():
            self._is_double, self._traces = True, None
            result = self._compute()
        mass = result.mantissa.real.clamp(min=0)
        exponent = result.exponent.masked_fill(mass == 0, -math.inf)
        return UnitScaled(mass.to(double(dtype)), exponent), self._is_double

    def _compute(self) -> UnitScaled:
        if not len(self._x):
            shape, dtype = (0, self._expression.num_outputs), self._snapshot.dtype
            return UnitScaled.of(self._x.new_zeros(shape, dtype=dtype))
        result = route.forward() if (route := self.route) else None
        if result is not None:
            return result
        # Z is computed once, and every probability depends on it, so it gets double precision.
        is_double = self._is_double or not self._expression.num_states
        return passes.forward(self.plan(), self._snapshot, self._x, is_double, self._traces)


def _delegate_chains(graph: Graph) -> Graph:
    """Return the graph with each long, observed chain inside it as a job of its own."""
    chains, lengths = find_chains(graph), {-1: 0}
    if len(graph) - 1 in chains:
        return graph
    for number, site in chains.items():
        lengths[number] = lengths[site.previous] + 1
    ends = {k for n, node in enumerate(graph) if n not in chains for k in node.inputs}
    # Where other layers tap a chain at several sites, each job would walk its start again.
    ends = {k for k in ends if lengths.get(k, 0) >= chain.MIN_SITES}
    if not ends or sum(lengths[k] for k in ends) > 2 * len(chains):
        return graph
    nodes = list(graph)
    for end in ends:
        own = prune(graph, end)
        states = {node.index: node.op.num_units for node in own if node.variable is not None}
        start = functools.partial(Job, Base(own, states))
        stores = frozenset([node.op.store for node in own if isinstance(node.op, Weight)])
        nodes[end] = Node(Subcircuit(start, graph[end].op.num_units, lengths[end], stores))
    return nodes
