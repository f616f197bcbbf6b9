"""From nested layers to a flat graph, and the arrays that it refers to."""

import functools
import itertools
from collections.abc import Generator, Sequence
from typing import NamedTuple

from torch import Tensor

from tn2circ.graph.nodes import (
    FIRST_HIDDEN,
    Add,
    Density,
    Einsum,
    Node,
    OneHot,
    Tabulated,
    Weight,
    append,
    recurse,
)
from tn2circ.layers import Array, Contraction, Hadamard, Kronecker, Layer, Sum
from tn2circ.leaves import ContinuousLeaf, Hidden, Leaf
from tn2circ.leaves.table import FormulaLeaf

# A long chain has few different operations, which are shared.
_weight, _one_hot = functools.lru_cache(1024)(Weight), functools.lru_cache(1024)(OneHot)


class Group(NamedTuple):
    """Matrices of one shape, to be stored side by side."""

    is_weight: bool  # else the parameters of continuous leaves
    matrices: list[Tensor]
    arrays: list[Array]  # the same, as the user gave them


class Lowering:
    """The graph of a layer.

    Attributes:
        num_states: for each variable, its number of states, or 0 if it is continuous.
            Hidden legs are among them, with negative numbers.
    """

    def __init__(self, output: Layer) -> None:
        self.graph: list[Node] = []
        self.groups: list[Group] = []
        self.num_states: dict[int, int] = {}
        self._hidden = itertools.count(FIRST_HIDDEN, -1)
        self._group_numbers: dict[tuple[bool, int, int], int] = {}
        self._stored: dict[tuple[int, bool], tuple[int, int, bool]] = {}
        recurse(self._lower, output)

    def _lower(self, layer: Layer) -> Generator[Layer, int, int]:
        if isinstance(layer, Leaf):
            return append(self.graph, self._leaf(layer))
        if isinstance(layer, Hidden):
            return append(self.graph, self._indicator(next(self._hidden), layer.num_units))
        if isinstance(layer, Contraction):
            return (yield from self._contract(layer))
        if not isinstance(layer, Sum):
            return (yield from self._fuse(layer, None))
        terms, start = [], 0
        for part in layer.inputs:
            terms.append((yield from self._fuse(part, (layer.weight, start))))
            start += part.num_units
        if len(terms) == 1:
            return terms[0]
        return append(self.graph, Node(Add(layer.num_units), tuple(terms)))

    def _fuse(self, layer: Layer, block: tuple[Array, int] | None) -> Generator[Layer, int, int]:
        """Add the node of a layer times a block of a weight, or of a bare product."""
        factors = layer.inputs if isinstance(layer, (Hadamard, Kronecker)) else (layer,)
        inputs = []
        for factor in factors:
            inputs.append((yield factor))
        num_outputs = 0
        if block:
            weight, start = block
            rows = start, start + layer.num_units
            inputs.append(self._weight(weight, weight.values.T, *rows, is_flipped=True))
            num_outputs = weight.values.shape[0]
        widths = tuple([factor.num_units for factor in factors])
        op = _product(isinstance(layer, Hadamard), widths, num_outputs)
        return append(self.graph, Node(op, tuple(inputs)))

    def _contract(self, layer: Contraction) -> Generator[Layer, int, int]:
        inputs = []
        for part in layer.operands:
            if isinstance(part, Layer):
                inputs.append((yield part))
            else:
                matrix = part.values.reshape(-1, *part.values.shape[-1:] or [1])
                inputs.append(self._weight(part, matrix, 0, len(matrix)))
        op = Einsum((*layer.labels,), layer.output, layer.sizes, (False,) * len(inputs))
        return append(self.graph, Node(op, tuple(inputs)))

    def _leaf(self, leaf: Leaf) -> Node:
        if isinstance(leaf, FormulaLeaf):
            count = leaf.family.num_states
        else:
            count = len(leaf.values.values) if leaf.values else leaf.num_units
        if isinstance(leaf, ContinuousLeaf):
            declare(self.num_states, leaf.variable, 0)
            node = Node(Density((leaf.family,)), self._parameters(leaf.parameters), leaf.variable)
        else:
            node = self._indicator(leaf.variable, count)
        if not (leaf.values or isinstance(leaf, FormulaLeaf)):
            return node
        functions = append(self.graph, node)
        if isinstance(leaf, FormulaLeaf):
            parameters = self._parameters(leaf.parameters)
            table = append(self.graph, Node(Tabulated(leaf.family), parameters))
        elif leaf.values:
            table = self._weight(leaf.values, leaf.values.values, 0, count)
        return Node(_product(False, (count,), leaf.num_units), (functions, table))

    def _parameters(self, arrays: Sequence[Array]) -> tuple[int, ...]:
        return tuple(
            [self._weight(p, p.values.reshape(1, -1), 0, 1, is_weight=False) for p in arrays]
        )

    def _indicator(self, variable: int, num_states: int) -> Node:
        declare(self.num_states, variable, num_states)
        return Node(_one_hot(num_states), (), variable)

    def _weight(
        self,
        array: Array,
        matrix: Tensor,
        start: int,
        stop: int,
        is_flipped: bool = False,
        is_weight: bool = True,
    ) -> int:
        """Add the node of some rows of `matrix`, which is `array` with the input axis first."""
        key = (id(array.source), is_weight)
        if key not in self._stored or not self._is_unchanged(array, *self._stored[key][:2]):
            rows, columns = matrix.shape
            number = self._group_numbers.setdefault((is_weight, rows, columns), len(self.groups))
            if number == len(self.groups):
                self.groups.append(Group(is_weight, [], []))
            self._stored[key] = (number, len(self.groups[number].arrays), is_flipped)
            self.groups[number].matrices.append(matrix)
            self.groups[number].arrays.append(array)
        number, index, was_flipped = self._stored[key]
        op = _weight(0, number, start, stop, matrix.shape[1], is_flipped != was_flipped)
        return append(self.graph, Node(op, (), index))

    def _is_unchanged(self, array: Array, group: int, index: int) -> bool:
        """Return False for a buffer that the user refilled between two layers."""
        return array.values.equal(self.groups[group].arrays[index].values)


def declare(known: dict[int, int], variable: int, num_states: int) -> None:
    """Record a variable's number of states, 0 if continuous, which all its leaves must share."""
    if known.setdefault(variable, num_states) != num_states:
        first, second = (
            f"has {count} states" if count else "is continuous"
            for count in (known[variable], num_states)
        )
        raise ValueError(
            f"Variable {variable} {first} in one leaf, but {second} in another. "
            "Make all leaves of a variable agree, or give one of them a new variable."
        )


@functools.lru_cache(maxsize=1024)
def _product(is_hadamard: bool, widths: tuple[int, ...], num_outputs: int) -> Einsum:
    """Return a product of inputs, then times an (in, out) weight unless `num_outputs` is 0."""
    sizes = widths[:1] if is_hadamard else widths
    inputs: list[tuple[int, ...]] = [(0 if is_hadamard else k,) for k in range(len(widths))]
    output = tuple(range(len(sizes)))
    if num_outputs:
        inputs.append((*output, len(sizes)))
        output, sizes = (len(sizes),), (*sizes, num_outputs)
    return Einsum(tuple(inputs), output, sizes, (False,) * len(inputs))
