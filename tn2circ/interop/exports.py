"""What all exports share: the library, the source in its own format, and its arrays."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from tn2circ.circuit import Circuit
from tn2circ.convert import to_cp, to_network, to_tensor_train, to_tucker
from tn2circ.convert.sources import Source, check_single, read_foreign, to_circuit
from tn2circ.interop.geometry import is_cp, is_tucker, simplest
from tn2circ.networks import CP, TensorNetwork, TensorRing, TensorTrain, Tucker
from tn2circ.scaled import share_scale

Discrete = TensorTrain | TensorRing | CP | Tucker | TensorNetwork


def own_format(source: Source) -> Discrete:
    """Return a source as the kind of network that it is, so that it gains no parameter."""
    source = read_foreign(source) or source
    if isinstance(source, Discrete) and not getattr(source, "leaves", None):
        return source
    network = simplest(to_network(circuit := _discrete_circuit(source)))
    if isinstance(network, TensorNetwork) and is_cp(network):
        return to_cp(circuit)
    return (
        to_tucker(circuit) if isinstance(network, TensorNetwork) and is_tucker(network) else network
    )


def as_train(source: Source) -> TensorTrain:
    is_plain = isinstance(source, TensorTrain) and not source.leaves
    return source if is_plain else to_tensor_train(_discrete_circuit(source))


def _discrete_circuit(source: Source) -> Circuit:
    check_single(circuit := to_circuit(source), "network in another library")
    return circuit


def scaled_arrays(tensors: Sequence[Tensor], log_scale: float = 0.0) -> list[np.ndarray]:
    """Return numpy copies whose product includes `exp(log_scale)`."""
    return [t.numpy(force=True).copy() for t in share_scale(tensors, log_scale, tensors[0].dtype)]


def arrays_and_rest(tensors: Sequence[Tensor], log_scale: float) -> tuple[list[np.ndarray], float]:
    """Return `scaled_arrays` and 0, or the arrays and `log_scale` if they cannot hold it.

    A scale beside the arrays is the last resort, because other programs overlook it.
    """
    try:
        return scaled_arrays(tensors, log_scale), 0.0
    except ValueError:
        return scaled_arrays(tensors), log_scale
