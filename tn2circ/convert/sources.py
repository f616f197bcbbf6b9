"""What counts as a source, how each becomes a circuit, and what formats need of that."""

import functools
from collections.abc import Callable
from typing import Any, Protocol, TypeVar, runtime_checkable

from tn2circ.circuit import Circuit
from tn2circ.errors import format_variables

T = TypeVar("T")
Source = Any  # a circuit, a network, a plain model, or another library's object

# For each other library, by the name of its package: the function that reads its objects.
readers: dict[str, Callable[[Any], Source]] = {}
# Readers of plain tuples and lists, which return None for those that are not their library's.
sequence_readers: list[Callable[[Any], Source | None]] = []
# Readers of operators, which give cores (left, out, in, right).
mpo_readers: dict[str, Callable[[Any], list[Any]]] = {}


@runtime_checkable
class HasCircuit(Protocol):
    """A model, as conversions see it."""

    @property
    def mass(self) -> Circuit: ...

    def as_source(self) -> Circuit: ...


@functools.singledispatch
def to_circuit(source: Source) -> Circuit:
    """Return the circuit of a network, or of another library's object.

    The function is kept exactly: norm, sign, phase, variable order and dtype. A
    circuit is returned as it is, and a model gives the circuit inside it.
    """
    if isinstance(source, Circuit):
        return source
    if isinstance(source, HasCircuit):
        return source.as_source()
    if (network := read_foreign(source)) is not None:
        return to_circuit(network)
    raise TypeError(
        f"Cannot convert a {type(source).__name__}. Pass a Circuit, a network such as TensorTrain "
        f"or CP, a model, or an object of {', '.join(sorted(readers))}. Wrap a list of cores as "
        "TensorTrain(cores), a dense array as TensorTrain.from_dense(array) and a layer as "
        "Circuit(layer), and open a file with `load`."
    )


def read_foreign(source: Source) -> Source | None:
    """Return the network of another library's object, or None if it is no such object."""
    if reader := reader_of(source, readers):
        return reader(source)
    if isinstance(source, tuple | list) and source:
        return next(filter(None, (reader(source) for reader in sequence_readers)), None)
    return None


def reader_of(source: object, known: dict[str, Callable[[Any], T]]) -> Callable[[Any], T] | None:
    """Return the reader for the library that defines an object's class, or one of its bases."""
    packages = (kind.__module__.partition(".")[0] for kind in type(source).__mro__)
    return next(filter(None, map(known.get, packages)), None)


def check_has_variables(circuit: Circuit) -> None:
    if not circuit.scope:
        raise ValueError("This circuit has no variables left. Call it for its value: `c()`.")


def check_discrete(circuit: Circuit, target: str) -> None:
    if continuous := [k for k, count in circuit.num_states.items() if count is None]:
        raise ValueError(
            f"A {target} has discrete variables, but {format_variables(continuous)} of this "
            "circuit are continuous. Integrate them out, or use `to_psd`."
        )


def check_single(circuit: Circuit, target: str) -> None:
    """Raise unless the circuit stands for one tensor."""
    check_discrete(circuit, target)
    if circuit.expression.hidden:
        raise ValueError(
            f"A {target} is one function, but this circuit has hidden legs. "
            "Use `to_purified_train`, or convert `square(circuit)`."
        )
    if circuit.num_outputs > 1:
        raise ValueError(
            f"A {target} is one function, but this circuit has {circuit.num_outputs} outputs. "
            "Put a Sum with one output on top, or convert `square(circuit)`."
        )
