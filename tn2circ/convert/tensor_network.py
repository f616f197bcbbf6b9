"""A network on any graph is a `Contraction` layer for each step of a contraction tree."""

import math
from collections.abc import Hashable
from typing import Any

from tn2circ.circuit import Circuit
from tn2circ.convert.contraction_tree import Graph, best_tree, sweep
from tn2circ.convert.reading import read_discrete, read_weights
from tn2circ.convert.sources import Source, check_discrete, to_circuit
from tn2circ.layers import Contraction
from tn2circ.leaves import Indicator
from tn2circ.limits import check_size, collector_paused
from tn2circ.networks import TensorNetwork


@to_circuit.register
@collector_paused()
def contract_network(network: TensorNetwork, in_order: bool = False) -> Circuit:
    """Return the circuit of a network, along the best tree found or tensor by tensor."""
    operands, sizes = network.operands()
    graph = Graph([labels for _, labels in operands], sizes, len(network.variables))
    if in_order:
        tree = graph.follow(sweep(range(len(operands))))
    else:
        tree = best_tree(graph)
        check_size(
            f"Squared along the best tree found, this network takes about "
            f"10^{math.log10(tree.cost):.0f} operations, and its widest step",
            [tree.peak],
            network.dtype.itemsize,
            "Lower its ranks, or its width.",
        )
    parts: list[Any] = [*operands]
    parts += [(Indicator(k, states), (k,)) for k, states in enumerate(network.shape)]
    size_of = dict[Hashable, int](enumerate(sizes))
    for inputs, output in tree.steps:
        parts.append((Contraction([parts[k] for k in inputs], output, size_of), output))
    return Circuit(parts[-1][0], log_scale=network.log_scale)


@collector_paused()
def to_network(source: Source) -> TensorNetwork:
    """Return a discrete source as a network with integer indices, and its variables in order.

    A circuit that only contracts gives back its own arrays. Any other gives a tensor for each
    scope, with a hyper-index for each Hadamard product. Any hidden legs, and the outputs if
    there are several, are further open indices, in that order.
    """
    check_discrete(circuit := to_circuit(source), "tensor network")
    wiring = read_weights(circuit) or read_discrete(circuit)
    sizes, variables = wiring.sizes, dict[int, None]()
    for label in (*wiring.legs, *wiring.hidden, *wiring.long([wiring.output])):
        if label in variables:
            shared, label = label, wiring.new_label(sizes[label])
            wiring.tensors.append((wiring.identity(sizes[label]), (shared, label)))
        variables[label] = None
    present = {k for _, labels in wiring.tensors for k in labels}
    wiring.tensors += [
        (wiring.identity(1).expand(sizes[k], 1), (k,)) for k in variables if k not in present
    ]
    indices = [[k for k in axes if sizes[k] > 1 or k in variables] for _, axes in wiring.tensors]
    tensors = [
        wiring.plain(tensor).reshape([sizes[k] for k in labels])
        for (tensor, _), labels in zip(wiring.tensors, indices, strict=True)
    ]
    return TensorNetwork(tensors, indices, variables, log_scale=wiring.log_scale)
