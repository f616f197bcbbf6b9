"""What counts as a source, and how each becomes a circuit."""

import functools
from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

from tn2circ.circuit import Circuit

Source = Any  # a circuit, a network, a plain model, or another library's object

# For each other library, by the name of its package: the function that reads its objects.
readers: dict[str, Callable[[Any], Source]] = {}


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
    for kind in type(source).__mro__:
        if reader := readers.get(kind.__module__.partition(".")[0]):
            return to_circuit(reader(source))
    raise TypeError(
        f"Cannot convert a {type(source).__name__}. Pass a Circuit, TensorTrain, CP, Tucker, "
        f"PSDModel or model, or an object of {', '.join(readers)}. Wrap a list of cores as "
        "TensorTrain(cores), and a layer as Circuit(layer)."
    )
