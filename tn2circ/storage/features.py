"""The leaves of a tensor train, with the ties between their arrays."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tn2circ.leaves import Indicator, Leaf, Table
from tn2circ.leaves.base import Family


class Tied:
    """An array of a leaf. Equal ones are one parameter in a circuit, and one record in a file."""

    def __init__(self, values: Tensor, source: object = None) -> None:
        self.values, self.source = values, values if source is None else source

    def __hash__(self) -> int:
        return id(self.source)

    def __eq__(self, other: Any) -> bool:
        return (
            type(other) is Tied and self.source is other.source and self.values.equal(other.values)
        )


def take_apart(leaf: Leaf) -> list[Any]:
    """Return the arguments of `put_together`."""
    parameters = [Tied(array.values, array.source) for array in getattr(leaf, "parameters", ())]
    values = Tied(leaf.values.values, leaf.values.source) if leaf.values else None
    return [leaf.num_units, getattr(leaf, "family", None), parameters, values]


def put_together(
    num_units: int, family: Family | None, parameters: Sequence[Tied], values: Tied | None
) -> Leaf:
    """Return a leaf of variable 0, which a train moves to its site."""
    arrays = [array.values for array in (*parameters, values) if array]
    if len(parameters) != (count := family.num_parameters if family else 0):
        raise ValueError(f"This leaf has {len(parameters)} parameters, but its kind has {count}.")
    if family:
        leaf = family.leaf(0, arrays)
    else:
        leaf = Table(0, *arrays) if arrays else Indicator(0, num_units)
    if take_apart(leaf) != [num_units, family, list(parameters), values]:
        raise ValueError("The sizes, family and arrays of this leaf do not fit each other.")
    return leaf
