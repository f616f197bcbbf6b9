"""What all constraints are built from: one wide layer of 0/1 weights for each node of a tree."""

import copy
from typing import Any, TypeAlias

import numpy as np

from tn2circ import trees
from tn2circ.arrays import as_count
from tn2circ.circuit import Circuit
from tn2circ.errors import format_variables
from tn2circ.layers import Hadamard, Kronecker, Layer, Sum
from tn2circ.leaves import Indicator
from tn2circ.limits import check_size

# A variable, or the positions of two earlier nodes. A binary tree is a list of them, root last.
Split: TypeAlias = int | tuple[int, int]


def check_count(num_variables: Any, name: str = "num_variables") -> int:
    check_size("A circuit on this many variables", [count := as_count(num_variables, name)], 1024)
    return count


def binary_tree(tree: trees.Tree | None, num_variables: int) -> list[Split]:
    """Return a tree, or else the chain, with wide nodes halved as `random_circuit` halves them."""
    nodes: list[Split] = []

    def add(node: Split) -> int:
        nodes.append(node)
        return len(nodes) - 1

    def halve(parts: list[int]) -> int:
        middle = (len(parts) + 1) // 2
        return add((halve(parts[:middle]), halve(parts[middle:]))) if parts[1:] else parts[0]

    trees.fold(trees.chain(num_variables) if tree is None else tree, add, halve)
    variables = [node for node in nodes if isinstance(node, int)]
    if sorted(variables) != list(range(num_variables)):
        raise ValueError(
            f"The tree has the variables {format_variables(variables)}, but the constraint has "
            f"{format_variables(range(num_variables))}. Give it each of those, counted from 0."
        )
    return nodes


class Assembly:
    """Makes the layers of one circuit. Equal weights are stored once."""

    def __init__(self) -> None:
        self._sums: dict[tuple[int, int, bytes], Sum] = {}
        self._size = 0

    def select(self, layer: Layer, inputs: np.ndarray, outputs: np.ndarray, width: int) -> Layer:
        """Return the layer whose unit `outputs[k]` has the term `inputs[k]`, for each k."""
        key = (width, layer.num_units, np.stack([outputs, inputs]).tobytes())
        if key not in self._sums:
            self._size += width * layer.num_units
            remedy = "Choose a tree that keeps related variables close, or a simpler constraint."
            check_size("This constraint", [self._size], 32, remedy)
            weight = np.zeros((width, layer.num_units))
            weight[outputs, inputs] = 1
            self._sums[key] = Sum(weight, layer)
        return tied(self._sums[key], layer)

    def join(self, left: Layer, right: Layer, terms: np.ndarray, width: int) -> Layer:
        """Return sums of products, given each term's (left unit, right unit, output)."""
        (first, second, outputs), every = terms, np.arange(terms.shape[1])
        if isinstance(left, Indicator) and isinstance(right, Indicator):
            states = np.arange(left.num_units)  # the chain kernels need a weight at the first site
            left = self.select(left, states, states, len(states))
        sparse = len(every) * (left.num_units + right.num_units + width)
        is_site = isinstance(left, Indicator) or isinstance(right, Indicator)
        if is_site or not 0 < sparse < left.num_units * right.num_units * width:
            inputs = first * right.num_units + second
            return self.select(Kronecker(left, right), inputs, outputs, width)
        factors = map(self.select, (left, right), (first, second), [every] * 2, [len(every)] * 2)
        return self.select(Hadamard(*factors), every, outputs, width)


def tied(original: Layer, layer: Layer) -> Layer:
    """Return a sum with the same weight, over another layer. A new Sum would copy the weight."""
    result = copy.copy(original)
    result.inputs = (layer,)
    return result


def fixed(output: Layer) -> Circuit:
    """Return a circuit that no optimiser changes."""
    return Circuit(output).requires_grad_(False)


def padded(width: int) -> int:
    """Round a width up by at most a quarter, because each distinct shape costs time to plan."""
    step = 1 << max(0, width.bit_length() - 3)
    return max(1, -(-width // step) * step)
