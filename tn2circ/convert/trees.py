"""Canonical forms and truncation of any structured circuit, as a tree of tensors."""

import functools

import torch
from torch import Tensor

from tn2circ import linalg
from tn2circ.circuit import Circuit
from tn2circ.convert.reading import read_regions
from tn2circ.convert.sources import Source, check_discrete, to_circuit
from tn2circ.layers import Kronecker, Layer, Sum
from tn2circ.leaves import Hidden, Indicator
from tn2circ.limits import check_size, collector_paused
from tn2circ.networks import TensorTrain
from tn2circ.scaled.floats import double


class Tree:
    """A circuit's nodes. Leg -1 - k is its k-th variable, and the hidden legs follow those."""

    def __init__(self, circuit: Circuit) -> None:
        check_discrete(circuit, "tree of tensors")
        self.circuit, self.nodes = circuit, list[linalg.Node]()
        self.legs = {**circuit.expression.num_states, **circuit.expression.hidden}
        sites = {variable: site for site, variable in enumerate(self.legs)}
        regions, numbers = read_regions(circuit, not circuit.is_structured), list[int]()

        @functools.cache
        def identity(size: int) -> Tensor:
            check_size("A product layer, written out,", [size, size], 2 * circuit.dtype.itemsize)
            return torch.eye(size, dtype=double(circuit.dtype), device=circuit.device)

        def hadamard(children: list[int], width: int) -> int:
            return functools.reduce(lambda a, b: self._add((a, b), identity(width), True), children)

        for region in regions:
            below = [(numbers[k], regions[k].num_units) for k in region.children]
            if region.variable is not None:
                below = [(-1 - sites[region.variable], region.num_terms)]
            elif region.is_hadamard:
                below = [(hadamard([k for k, _ in below], region.num_terms), region.num_terms)]
            elif len(thin := [k for k, width in below if width == 1]) > 2:  # too many for axes
                below = [(k, width) for k, width in below if width > 1] + [(hadamard(thin, 1), 1)]
            children, widths = zip(*below, strict=True)
            if region.weight is None and len(below) == 1 and region is not regions[-1]:
                numbers.append(children[0])
            else:
                weight = identity(region.num_terms) if region.weight is None else region.weight
                numbers.append(self._add(children, weight.reshape(*widths, -1)))

    def _add(self, *fields: object) -> int:
        self.nodes.append(linalg.Node(*fields))  # type: ignore[arg-type]
        return len(self.nodes) - 1

    def rebuild(self, tensors: list[Tensor], log_norm: float) -> Circuit:
        """Return the circuit that has these tensors at the nodes."""
        leaves = [Indicator(k, n) if k >= 0 else Hidden(n) for k, n in self.legs.items()]
        sums: dict[int, tuple[Tensor, Layer]] = {}

        def layer(number: int) -> Layer:
            if number < 0:
                return leaves[-1 - number]
            weight, product = sums.pop(number)
            return Sum(weight.T.to(self.circuit.dtype), product)

        for number, ((first, *others), *_) in enumerate(self.nodes):
            weight = tensors[number].flatten(0, -2)
            if others:
                sums[number] = weight, Kronecker(*map(layer, (first, *others)))
            elif first < 0:
                sums[number] = weight, layer(first)
            else:  # two sums in a row are one
                below, product = sums.pop(first)
                sums[number] = below @ weight, product
        return Circuit(layer(len(tensors) - 1), log_scale=self.circuit.log_scale + log_norm)


@collector_paused()
def canonicalize(source: Source) -> Circuit | TensorTrain:
    """Return the same function, with orthonormal units in every sum layer but the output.

    That has norm 1, so `log_scale` is the log of the norm. A train gives a train, and
    any other discrete source a new circuit.
    """
    if isinstance(source, TensorTrain):
        return source.canonicalize(-1)
    tree = Tree(to_circuit(source))
    return tree.rebuild(*linalg.canonical_form(tree.nodes))


@collector_paused()
def compress(
    source: Source, max_rank: int | None = None, tol: float = 0.0
) -> Circuit | TensorTrain:
    """Return the source as `canonicalize` does, with its inner sum layers truncated by SVD.

    The result's `truncation_error` is the relative 2-norm error, over all variables, outputs
    and hidden legs. It is at most `tol` unless `max_rank` forces more.
    """
    if isinstance(source, TensorTrain):
        return source.compress(max_rank, tol)
    tree = Tree(to_circuit(source))
    truncation = linalg.Truncation(max_rank, tol, tree.circuit.dtype, len(tree.nodes) - 1)
    circuit = tree.rebuild(*linalg.truncate(tree.nodes, truncation.basis))
    circuit.truncation_error = truncation.error  # type: ignore[assignment]
    return circuit
