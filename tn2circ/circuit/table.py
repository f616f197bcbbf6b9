"""A circuit's graph, described layer by layer for people to read."""

import collections
import math
from dataclasses import dataclass, field

from torch import Tensor

from tn2circ.engine.store import Snapshot
from tn2circ.engine.terms import constants
from tn2circ.graph.expressions import Expression
from tn2circ.graph.nodes import (
    Add,
    Density,
    Einsum,
    Elementwise,
    OneHot,
    Ones,
    Operand,
    Scale,
    Tabulated,
    Weight,
    joint_labels,
    operands_of,
)
from tn2circ.graph.scopes import Scope, Scopes
from tn2circ.limits import collector_paused
from tn2circ.scaled import lift


@dataclass(frozen=True)
class LayerInfo:
    """One row of `Circuit.layers`.

    Attributes:
        kind: "Sum", "Hadamard", "Kronecker", "Constant", or the name of a leaf.
        inputs: the positions of its input layers, which come earlier.
        parameters: copies of its arrays, shaped as its constructor takes them. A Sum has a
            block for each input, or after an operator the factors of its weight.
    """

    kind: str
    inputs: tuple[int, ...]
    num_units: int
    parameters: tuple[Tensor, ...] = field(repr=False)
    _scope: tuple[Scopes, Scope] = field(repr=False)

    @property
    def scope(self) -> frozenset[int]:
        """The variables that the layer depends on."""
        scopes, scope = self._scope
        return frozenset(k for k in scopes.variables(scope) if k >= 0)


@collector_paused()
def list_layers(expression: Expression, snapshot: Snapshot | None) -> list[LayerInfo]:
    """Return the layers, inputs first; without a snapshot, they list no parameters."""
    return _Lister(expression, snapshot).layers


class _Lister:
    """Takes fused nodes apart into products and sums, and joins the blocks of a wide sum."""

    def __init__(self, expression: Expression, snapshot: Snapshot | None) -> None:
        self.layers: list[LayerInfo] = []
        self._graph, self._scopes = expression.graph, expression.structure.scopes
        self._snapshot, self._positions = snapshot, dict[int, int]()
        uses = collections.Counter(k for node in self._graph for k in node.inputs)
        sums = [node for node in self._graph if isinstance(node.op, Add)]
        self._blocks = {
            k
            for node in sums
            for k in node.inputs
            if uses[k] == 1 and type(self._graph[k].op) is Einsum
        }
        shown = {len(self._graph) - 1}  # a function of weights counts as one weight
        for number in reversed(range(len(self._graph))):
            if number in shown and not isinstance(self._graph[number].op, Elementwise):
                shown.update(self._graph[number].inputs)
        for number in sorted(shown - self._blocks):
            if isinstance(self._graph[number].op, Density | Einsum | Add):
                self._position(number)
        self._position(len(self._graph) - 1)

    def _position(self, number: int) -> int:
        if number not in self._positions:
            self._positions[number] = self._list(number)
        return self._positions[number]

    def _list(self, number: int) -> int:
        op, inputs, index = self._graph[number]
        arrays = self._arrays(number)
        if isinstance(op, Add):
            terms = [self._product(k) if k in self._blocks else self._position(k) for k in inputs]
            arrays = [array.T for k in inputs if k in self._blocks for array in self._arrays(k)]
            return self._add("Sum", number, terms, arrays)
        if isinstance(op, Density):
            kind = "Constant" if op.is_integrated else op.families[0].name
            return self._add(kind, number, [], [array[0] for array in arrays])
        table = self._graph[inputs[1]].op if len(inputs) == 2 and self._scopes[number] else None
        if isinstance(table, Tabulated):
            return self._add(table.family.name, number, [], [a[0] for a in self._arrays(inputs[1])])
        if not isinstance(op, Einsum):
            kind = (
                "Constant" if not isinstance(op, OneHot) else "Hidden" if index < 0 else "Indicator"
            )
            return self._add(kind, number, [], [])
        if not (factors := self._factors(number)):
            return self._add("Constant", number, [], arrays)
        first, *others = factors
        is_weighted = len(factors) < len(inputs) or op.num_units != self._width(number)
        if is_weighted and not others and isinstance(self._graph[first.node].op, OneHot | Ones):
            return self._add("Table" if self._scopes[number] else "Constant", number, [], arrays)
        product = self._product(number)
        return (
            self._add("Sum", number, [product], [a.T for a in arrays]) if is_weighted else product
        )

    def _product(self, number: int) -> int:
        factors = self._factors(number)
        inputs = [self._position(factor.node) for factor in factors]
        if len(inputs) == 1:
            return inputs[0]
        kind = "Hadamard" if len({factor.labels for factor in factors}) == 1 else "Kronecker"
        return self._add(kind, number, inputs, [], self._width(number))

    def _factors(self, number: int) -> list[Operand]:
        operands = operands_of(self._graph[number])
        return [
            operand
            for operand in operands
            if not isinstance(
                self._graph[operand.node].op, Weight | Tabulated | Scale | Elementwise
            )
        ]

    def _width(self, number: int) -> int:
        sizes = self._graph[number].op.sizes
        return math.prod(sizes[label] for label in joint_labels(self._factors(number)))

    def _arrays(self, number: int) -> list[Tensor]:
        if self._snapshot is None:
            return []
        snapshot, arrays = self._snapshot, []
        for k in self._graph[number].inputs:
            op, _, index = self._graph[k]
            if type(op) is Weight:
                arrays.append(snapshot.stack(op)[index].clone())
            elif isinstance(op, Elementwise):
                values = lift(constants(self._graph, snapshot)(k))
                arrays.append(values.to_tensor(snapshot.dtype))
        return arrays

    def _add(
        self, kind: str, number: int, inputs: list[int], arrays: list[Tensor], units: int = 0
    ) -> int:
        units, scope = units or self._graph[number].op.num_units, self._scopes[number]
        self.layers.append(LayerInfo(kind, (*inputs,), units, (*arrays,), (self._scopes, scope)))
        return len(self.layers) - 1
