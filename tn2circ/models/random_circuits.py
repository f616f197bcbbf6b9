"""Circuits on a variable tree, with parameters from which training works."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tn2circ import trees
from tn2circ.arrays import as_count, is_sequence, random_normal, resolve_dtype
from tn2circ.circuit import Circuit
from tn2circ.layers import Hadamard, Kronecker, Layer, Sum
from tn2circ.leaves import Table
from tn2circ.limits import check_size

_TABLE_NOISE, _WEIGHT_NOISE = 0.1, 0.1


def random_circuit(
    tree: trees.Tree,
    *,
    units: int,
    leaf: str = "table",
    num_states: int | Sequence[int] | None = None,
    layer: str = "cp",
    outputs: int = 1,
    monotone: bool = False,
    dtype: torch.dtype | None = None,
    generator: torch.Generator | None = None,
) -> Circuit:
    """Return a structured circuit that starts near the uniform distribution, at any depth.

    Args:
        tree: nested tuples of variables, such as those of `tn2circ.trees`.
        units: the width of every layer but the last.
        leaf: "table".
        num_states: of every variable, or a list indexed by variable.
        layer: "cp" for `Sum(Hadamard)`, or "tucker" for `Sum(Kronecker)` with nodes made binary.
        monotone: whether weights are non-negative, and stay so under training.
    """
    units = as_count(units, "units")
    outputs = as_count(outputs, "outputs")
    dtype = resolve_dtype(dtype)
    if leaf != "table":
        raise ValueError(f'leaf is {leaf!r}. Choose "table".')
    if layer not in ("cp", "tucker"):
        raise ValueError(f'layer is {layer!r}. Choose "cp" or "tucker".')
    if monotone and dtype.is_complex:
        raise ValueError(f"A monotone circuit is real, but dtype is {dtype}. Drop one of the two.")
    states = _num_states(trees.fold(tree, lambda variable: [variable], _concatenate), num_states)
    size = units * sum(states.values()) + len(states) * units ** (2 if layer == "cp" else 3)
    check_size("This circuit", [size], dtype.itemsize, "Use fewer units.")

    def near(mean: Tensor, noise: float) -> Tensor:
        values = random_normal(mean.shape, dtype, generator) * noise
        values += mean.to(values.device)
        return values.abs() if monotone else values

    def table(variable: int) -> Layer:
        count = states[variable]
        return Table(variable, near(torch.ones(count, units), _TABLE_NOISE) / math.sqrt(count))

    def mix(product: Layer, num_outputs: int = units) -> Layer:
        # Each unit starts by following its own inputs, and the outputs by averaging theirs.
        mean = (
            torch.eye(units)
            if num_outputs == units
            else torch.full((num_outputs, units), 1 / units)
        )
        if product.num_units > units:
            mean = torch.diag_embed(mean).flatten(1)
        return Sum(near(mean, _WEIGHT_NOISE / product.num_units), product)

    def multiply(children: list[Layer]) -> Layer:
        if layer == "tucker" and len(children) > 2:
            middle = (len(children) + 1) // 2
            children = [
                multiply(h) if len(h) > 1 else h[0] for h in (children[:middle], children[middle:])
            ]
        children = [child if isinstance(child, Table) else mix(child) for child in children]
        return Hadamard(*children) if layer == "cp" else Kronecker(*children)

    circuit = Circuit(mix(trees.fold(tree, table, multiply), outputs))
    circuit.store.reads_abs = monotone
    return circuit


def _concatenate(lists: list[list[int]]) -> list[int]:
    *others, longest = sorted(lists, key=len)
    for other in others:
        longest += other
    return longest


def _num_states(variables: list[int], num_states: Any) -> dict[int, int]:
    if num_states is None:
        raise ValueError("Table leaves need `num_states`: one number, or a list by variable.")
    if not is_sequence(num_states):
        return dict.fromkeys(variables, as_count(num_states, "num_states"))
    counts = [as_count(count, "Each number of states") for count in num_states]
    if len(counts) != max(variables) + 1:
        raise ValueError(
            f"num_states has {len(counts)} entries, but the tree's variables go up to "
            f"{max(variables)}. Give one for each variable, or one number for all."
        )
    return {variable: counts[variable] for variable in variables}
