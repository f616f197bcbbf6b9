"""A tensor ring is a chain whose units carry the closing bond beside their own."""

from tn2circ.circuit import Circuit
from tn2circ.convert.line import Line
from tn2circ.convert.sources import Source, check_single, to_circuit
from tn2circ.convert.tensor_network import contract_network
from tn2circ.convert.tensor_train import stored_cores, to_tensor_train
from tn2circ.limits import collector_paused
from tn2circ.networks import TensorRing


@to_circuit.register
@collector_paused()
def _(ring: TensorRing) -> Circuit:
    return contract_network(ring.as_network(), in_order=True)


@collector_paused()
def to_tensor_ring(source: Source) -> TensorRing:
    """Return the ring of a source, exactly, with a site for each variable in order.

    Bonds between the first and last sites close it. Without any, it is the source's train.
    """
    check_single(circuit := to_circuit(source), "tensor ring")
    if not stored_cores(circuit) and (line := Line(circuit)).close():
        return TensorRing(line.cores("This ring"), log_scale=line.wiring.log_scale)
    train = to_tensor_train(circuit)
    return TensorRing(train.cores, log_scale=train.log_scale)
