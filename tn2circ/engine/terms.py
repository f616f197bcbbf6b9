"""Parts of a graph as numbers: the values of constants, and nodes spelled out unit by unit."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tn2circ.engine import passes
from tn2circ.engine.evaluate import evaluate
from tn2circ.engine.plan import Plan
from tn2circ.engine.store import Snapshot, Storage
from tn2circ.graph.expressions import Expression
from tn2circ.graph.nodes import (
    Einsum,
    Elementwise,
    Graph,
    Ones,
    Operand,
    Tabulated,
    Weight,
    joint_labels,
    operands_of,
    prune,
)
from tn2circ.graph.scopes import Scopes
from tn2circ.limits import check_size
from tn2circ.scaled import Labels, Numbers, UnitScaled, einsum, lift

Constants = Callable[[int], Numbers]  # the value of a node that has no variables


class Terms(NamedTuple):
    """Each term is a product of one unit of each factor, and `weight` is (term, out).

    A weight of None is the identity.
    """

    factors: list[Operand]
    labels: Labels
    sizes: Labels
    weight: Numbers | None

    @property
    def num_terms(self) -> int:
        return math.prod(self.sizes[k] for k in self.labels)

    @property
    def is_hadamard(self) -> bool:
        return all(factor.labels == self.labels for factor in self.factors)

    @property
    def is_kronecker(self) -> bool:
        return sum(len(factor.labels) for factor in self.factors) == len(self.labels)

    def units(self, factor: Operand, terms: Tensor) -> Tensor:
        """Return which unit of a factor each of these terms uses."""
        if factor.labels == self.labels:
            return terms
        units = torch.zeros_like(terms)
        for label in factor.labels:
            place = math.prod(self.sizes[k] for k in self.labels[self.labels.index(label) + 1 :])
            units = units * self.sizes[label] + terms // place % self.sizes[label]
        return units


def contract(
    expression: Expression, storage: Storage, usual_exponent: float | None = None
) -> UnitScaled:
    """Return the differentiable outputs of an expression without variables, less `log_scale`.

    A zero gets the `usual_exponent`, if there is one, so that its gradient has a known scale.
    """
    no_variables = storage.stores[0].weights.new_empty(1, 0, dtype=torch.float64)
    values = evaluate([expression], storage, no_variables, usual_exponent or 0.0)[0][0]
    if usual_exponent is None:
        return values
    return UnitScaled(values.mantissa, values.exponent.nan_to_num(neginf=usual_exponent))


def constants(graph: Graph, snapshot: Snapshot) -> Constants:
    return functools.partial(_constant, graph, snapshot)


def _constant(graph: Graph, snapshot: Snapshot, number: int) -> Numbers:
    op, inputs, index = graph[number]
    if isinstance(op, Weight):
        return snapshot.stack(op)[index].to(snapshot.dtype)
    if isinstance(op, Ones):
        return identity(1, snapshot).expand(op.num_units, 1)
    if isinstance(op, Elementwise):
        return op.at(lift(_constant(graph, snapshot, inputs[0])))
    if isinstance(op, Tabulated):
        parameters = [snapshot.stack(graph[k].op)[graph[k].index, None].double() for k in inputs]
        return UnitScaled.of_log(op.family.log_table(parameters)[0], snapshot.dtype)
    no_variables = torch.empty(1, 0, device=snapshot.device)
    plan = Plan(prune(graph, number), snapshot)
    return passes.forward(plan, snapshot, no_variables, is_double=True)


def spell_out(graph: Graph, scopes: Scopes, number: int, value: Constants, like: Snapshot) -> Terms:
    """Return the terms of an `Einsum` node that has variables."""
    op, operands = graph[number].op, operands_of(graph[number])
    factors = [operand for operand in operands if scopes[operand.node]]
    labels, sizes, output = joint_labels(factors), op.sizes, op.output
    weights = [
        (value(node).conj() if is_conjugated else value(node), axes)
        for node, axes, is_conjugated in operands
        if not scopes[node]
    ]
    if not weights and output == labels:
        return Terms(factors, labels, sizes, None)
    shape = [*(sizes[k] for k in labels), op.num_units]
    if len(weights) != 1 or weights[0][1] != labels + output:
        check_size("A layer's weight, written out,", shape, like.dtype.itemsize)
    for label in set(labels).difference(output, *(axes for _, axes in weights)):  # a plain sum
        weights.append((identity(1, like).expand(sizes[label], 1), (label,)))
    for label in set(labels) & set(output):  # a label that passes through needs a copy
        weights.append((identity(sizes[label], like), (label, len(sizes))))
        output = tuple(len(sizes) if k == label else k for k in output)
        sizes = (*sizes, sizes[label])
    weight = einsum(weights, labels + output, sizes).reshape(-1, op.num_units)
    return Terms(factors, labels, sizes, weight)


def spelled_size(graph: Graph, scopes: Scopes, counts_stored: bool = True) -> int:
    """Return the entries of all weights that `spell_out` gives, or only of those that it makes."""
    total, free = 0, [[]] if counts_stored else [[], [Weight]]
    for (op, inputs, _), scope in zip(graph, scopes, strict=True):
        if scope and isinstance(op, Einsum):
            weights = [type(graph[k].op) for k in inputs if not scopes[k]]
            labels = {j for k, own in zip(inputs, op.inputs, strict=True) if scopes[k] for j in own}
            if weights not in free or not (weights or labels == set(op.output)):
                total += math.prod([op.sizes[k] for k in labels]) * op.num_units
    return total


def identity(size: int, like: Snapshot) -> Tensor:
    check_size("A layer's weight, written out,", [size, size], like.dtype.itemsize)
    return torch.eye(size, dtype=like.dtype, device=like.device)
