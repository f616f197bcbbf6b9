"""Every kind of object that a file may hold, under a name and with fields that never change.

Files written by earlier releases must still open: to change a kind, add one with a new name.
Families of leaves are kinds too, but describe themselves.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, get_type_hints

from torch import Tensor

from tn2circ import leaves
from tn2circ.circuit import Circuit, calculus, conjugate, integrate, multiply, square
from tn2circ.circuit.exponential import Exponential
from tn2circ.circuit.slopes import Logarithm
from tn2circ.graph import expressions, nodes, powers
from tn2circ.leaves.base import FAMILIES, NAMED, Family
from tn2circ.leaves.table import Formula
from tn2circ.models import Mixture, Monotone, Squared
from tn2circ.models.model import Constrained, Model
from tn2circ.networks import (
    CP,
    PSDModel,
    PurifiedTrain,
    TensorNetwork,
    TensorRing,
    TensorTrain,
    Tucker,
)
from tn2circ.networks.cores import Cores
from tn2circ.storage import builders, features, graphs

Saved = Cores | CP | Tucker | TensorNetwork | PSDModel | Circuit | Model

Integers = tuple[int, ...]
Tensors = tuple[Tensor, ...]
Names = tuple[Hashable, ...]
Circuits = tuple[Circuit, ...]
Operation = nodes.Weight | nodes.OneHot | nodes.Density | nodes.Tabulated | nodes.Einsum | nodes.Add


class Kind(NamedTuple):
    """How one class is written, and rebuilt.

    Attributes:
        cls: the class of the object, or for a circuit that of its expression.
        fields: the type of each field.
        build: makes the object from the fields, and checks them; by default, `cls`.
        values: gives the fields of an object; by default, its attributes of the same names.
        growth: how many copies of its parts' graphs it has.
    """

    cls: type
    fields: dict[str, Any]
    build: Callable[..., Any] | None = None
    values: Callable[[Any], Sequence[Any]] | None = None
    growth: int = 1


def kind_named(name: str) -> Kind | None:
    return KINDS.get(name) or (_family_kind(FAMILIES[name]) if name in FAMILIES else None)


@functools.cache
def _family_kind(cls: type[Family]) -> Kind:
    hints = get_type_hints(cls)
    fields = {field.name: hints[field.name] for field in dataclasses.fields(cls)}
    return Kind(cls, fields, lambda **values: cls(**values).checked())


def describe(obj: Any) -> tuple[str, Kind, Sequence[Any]]:
    """Return the name of an object's kind, that kind, and the values of its fields."""
    cls = type(obj.expression if type(obj) is Circuit else obj)
    cls = leaves.Leaf if cls is leaves.Indicator or cls in NAMED.values() else cls
    name = obj.name if isinstance(obj, Family) else _NAMES.get(cls, "")
    if (kind := kind_named(name)) is None or kind.cls is not cls:
        raise TypeError(
            f"Cannot save a {cls.__name__}, because files hold only tn2circ's own classes, and "
            "families with a name of their own. Save the circuits inside it, or its `state_dict()`."
        )
    return name, kind, kind.values(obj) if kind.values else [getattr(obj, k) for k in kind.fields]


def _network_values(network: TensorNetwork) -> list[Any]:
    def is_plain(name: Hashable) -> bool:
        if type(name) is tuple:
            return all(map(is_plain, name))
        return type(name) is str or (type(name) is int and abs(name) < 2**63)

    keeps_names = all(map(is_plain, network.sizes))
    names = {name: name if keeps_names else k for k, name in enumerate(network.sizes)}
    *indices, variables = ([names[k] for k in own] for own in (*network.indices, network.variables))
    return [network.tensors, indices, variables, network.log_scale]


def _operator(cls: type, build: Callable[[Circuit], Circuit], growth: int = 1) -> Kind:
    fields = {"operand": Circuit}
    return Kind(cls, fields, lambda operand: build(operand), lambda c: list(c.operands), growth)


KINDS = {
    "TensorTrain": Kind(
        TensorTrain,
        {
            "cores": Tensors,
            "log_scale": float,
            "truncation_error": float,
            "leaves": tuple[leaves.Leaf | None, ...],
        },
        builders.train,
        lambda train: [train.cores, train.log_scale, train.truncation_error, train.leaves or []],
    ),
    "TensorRing": Kind(TensorRing, {"cores": Tensors, "log_scale": float}),
    "PurifiedTrain": Kind(PurifiedTrain, {"cores": Tensors, "log_scale": float}),
    "CP": Kind(CP, {"factors": Tensors, "weights": Tensor}),
    "Tucker": Kind(Tucker, {"core": Tensor, "factors": Tensors, "modes": Integers}),
    "PSDModel": Kind(PSDModel, {"matrix": Tensor, "anchors": Tensor, "lengthscale": Tensor}),
    "TensorNetwork": Kind(
        TensorNetwork,
        {"tensors": Tensors, "indices": tuple[Names, ...], "variables": Names, "log_scale": float},
        values=_network_values,
    ),
    "Leaf": Kind(
        leaves.Leaf,
        {
            "num_units": int,
            "family": Family | None,
            "parameters": tuple[features.Tied, ...],
            "values": features.Tied | None,
        },
        features.put_together,
        features.take_apart,
    ),
    "Array": Kind(features.Tied, {"values": Tensor}),
    # The operations of nodes, which are checked with their graph
    "Weight": Kind(
        nodes.Weight,
        {"stack": int, "start": int, "stop": int, "num_columns": int, "transposed": bool},
        lambda stack, **rows: nodes.Weight(0, stack, **rows),
        lambda op: [op.group, op.start, op.stop, op.num_columns, op.transposed],
    ),
    "Indicator": Kind(nodes.OneHot, {"num_units": int}),
    "Continuous": Kind(
        nodes.Density,
        {"family": Family},
        lambda family: nodes.Density((family,)),
        lambda op: op.families,
    ),
    "Tabulated": Kind(nodes.Tabulated, {"family": Formula}),
    "Einsum": Kind(
        nodes.Einsum,
        {
            "inputs": tuple[Integers, ...],
            "output": Integers,
            "sizes": Integers,
            "conjugated": tuple[bool, ...],
        },
        graphs.einsum,
    ),
    "Add": Kind(nodes.Add, {"num_units": int}),
    # Circuits
    "Circuit": Kind(
        expressions.Base,
        {
            "nodes": tuple[tuple[Operation, Integers, int], ...],
            "stacks": tuple[tuple[bool, Tensor], ...],
            "dtype": str,
            "log_scale": float,
            "reads_abs": bool,
            "frozen": tuple[str, ...],
        },
        graphs.put_together,
        graphs.take_apart,
    ),
    "Product": Kind(
        expressions.Product, {"a": Circuit, "b": Circuit}, multiply, lambda c: list(c.operands)
    ),
    "Total": Kind(
        expressions.Total, {"operands": Circuits}, builders.total, lambda c: [list(c.operands)]
    ),
    "Integral": Kind(
        expressions.Integral,
        {"operand": Circuit, "variables": Integers},
        lambda operand, variables: integrate(operand, variables),
        lambda c: [*c.operands, sorted(c.expression.variables)],
    ),
    "Square": _operator(expressions.Square, square, growth=2),
    "Conjugate": _operator(expressions.Conjugate, conjugate),
    "Reciprocal": _operator(expressions.Reciprocal, builders.reciprocal),
    "Mass": _operator(expressions.Mass, builders.mass),
    "Deterministic": Kind(
        powers.Deterministic,
        {"operand": Circuit, "merging": str},
        builders.deterministic,
        lambda c: [*c.operands, c.expression.merging],
    ),
    "Power": Kind(
        powers.Raised,
        {"operand": Circuit, "exponent": float, "keeps_sign": bool},
        builders.power,
        lambda c: [*c.operands, c.expression.exponent, c.expression.keeps_sign],
    ),
    "Logarithm": _operator(Logarithm, calculus.log, growth=2),
    "Exponential": _operator(Exponential, calculus.exp, growth=2),
    # Models
    "Squared": Kind(Squared, {"circuit": Circuit}, lambda circuit: Squared(circuit), growth=2),
    "Monotone": Kind(Monotone, {"circuit": Circuit}, lambda circuit: Monotone(circuit)),
    "Constrained": Kind(Constrained, {"model": Model, "constraint": Circuit}),
    "Mixture": Kind(
        Mixture,
        {"models": tuple[Model, ...], "weights": Circuits},
        builders.mixture,
        lambda mixture: [list(mixture.models), list(mixture.factors)],
        growth=2,
    ),
}
_NAMES = {kind.cls: name for name, kind in KINDS.items()}
