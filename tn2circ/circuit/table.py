"""A circuit's graph, described layer by layer for people to read."""

import collections
from dataclasses import dataclass, field

from torch import Tensor

from tn2circ.engine.store import Snapshot
from tn2circ.graph.expressions import Expression
from tn2circ.graph.nodes import (
    Add,
    Density,
    Einsum,
    OneHot,
    Ones,
    Weight,
    joint_labels,
    operands_of,
)
from tn2circ.graph.scopes import Scope, Scopes


@dataclass(frozen=True)
class LayerInfo:
    """One row of `Circuit.layers`.

    Attributes:
        kind: "Sum", "Hadamard", "Kronecker", "Indicator", "Table", "Constant" or a leaf family.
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
        scopes, scope = self._scope
        return frozenset(scopes.variables(scope))


def list_layers(expression: Expression, snapshot: Snapshot | None) -> list[LayerInfo]:
    """Return the layers, inputs first; without a snapshot, they list no parameters."""
    graph, scopes = expression.graph, expression.structure.scopes
    consumers = collections.defaultdict(list)
    for node in graph:
        for k in node.inputs:
            consumers[k].append(node.op)
    layers: list[LayerInfo] = []
    positions: dict[int, int] = {}
    blocks: dict[int, tuple[tuple[int, ...], list[Tensor]]] = {}

    def add(kind: str, inputs: tuple[int, ...], units: int, arrays: list[Tensor]) -> int:
        layers.append(LayerInfo(kind, inputs, units, tuple(arrays), (scopes, scopes[number])))
        return len(layers) - 1

    def position(k: int) -> int:
        if k not in positions:  # indicators and ones are listed only where no table hides them
            kind = "Indicator" if isinstance(graph[k].op, OneHot) else "Constant"
            layers.append(LayerInfo(kind, (), graph[k].op.num_units, (), (scopes, scopes[k])))
            positions[k] = len(layers) - 1
        return positions[k]

    for number, node in enumerate(graph):
        op, weights = node.op, [graph[k] for k in node.inputs if type(graph[k].op) is Weight]
        arrays = [snapshot.stack(w.op)[w.index].clone() for w in weights] if snapshot else []
        if isinstance(op, Density):
            kind = "Constant" if op.is_integrated else op.family.__name__
            positions[number] = add(kind, (), op.num_units, [array[0] for array in arrays])
        elif isinstance(op, Add):
            parts = [blocks.pop(k) if k in blocks else ((position(k),), []) for k in node.inputs]
            inputs, arrays = zip(*parts, strict=True)  # type: ignore[assignment]
            positions[number] = add("Sum", sum(inputs, ()), op.num_units, sum(arrays, []))  # type: ignore[arg-type]
        elif isinstance(op, Einsum):
            factors = [o for o in operands_of(node) if type(graph[o.node].op) is not Weight]
            first = graph[factors[0].node].op
            if (
                len(factors) == 1
                and weights
                and isinstance(first, OneHot | Ones)
                and not any(isinstance(consumer, Add) for consumer in consumers[number])
            ):
                kind = "Table" if isinstance(first, OneHot) else "Constant"
                positions[number] = add(kind, (), op.num_units, arrays)
                continue
            inputs = tuple(position(factor.node) for factor in factors)
            if len(factors) > 1 or not weights:
                labels, width = joint_labels(factors), 1
                for label in labels:
                    width *= op.sizes[label]
                is_hadamard = all(factor.labels == labels for factor in factors)
                inputs = (add("Hadamard" if is_hadamard else "Kronecker", inputs, width, []),)
            arrays = [array.T for array in arrays]
            if not weights and layers[inputs[0]].num_units == op.num_units:
                positions[number] = inputs[0]
            elif [type(consumer) for consumer in consumers[number]] == [Add]:
                blocks[number] = inputs, arrays
            else:
                positions[number] = add("Sum", inputs, op.num_units, arrays)
    position(len(graph) - 1)
    return layers
