"""A CP decomposition is `Sum(Hadamard(tables))`."""

import math

import torch

from tn2circ.circuit import Circuit
from tn2circ.convert.reading import read_discrete
from tn2circ.convert.sources import Source, check_single, to_circuit
from tn2circ.convert.wiring import Wiring
from tn2circ.layers import Hadamard, Sum
from tn2circ.leaves import Table
from tn2circ.limits import check_size, collector_paused
from tn2circ.networks import CP
from tn2circ.scaled import lift, share_scale

# A deep circuit with more terms than this, and than entries, converts by its dense tensor.
_FEW_TERMS, _MAX_LOG_ENTRIES = 4096, math.log(2**28)


@to_circuit.register
def _(cp: CP) -> Circuit:
    return Circuit(Sum(cp.weights[None], Hadamard(*map(Table, range(len(cp.factors)), cp.factors))))


@collector_paused()
def to_cp(source: Source) -> CP:
    """Return the CP decomposition of a source, exactly, with a mode for each variable in order.

    A shallow circuit gives back its own factors. A deep one gives a term for each
    of its induced trees, so a train's CP rank is the product of its ranks.
    """
    circuit = to_circuit(source)
    check_single(circuit, "CP decomposition")
    wiring = read_discrete(circuit)
    owners, inner = _split(wiring)
    log_terms, log_entries = (
        sum(math.log(wiring.sizes[k]) for k in labels) for labels in (inner, wiring.legs)
    )
    is_deep = sum(wiring.sizes[k] > 1 for k in inner) > 1
    if (
        is_deep
        and math.log(_FEW_TERMS) < log_terms > log_entries
        and log_entries < _MAX_LOG_ENTRIES
    ):
        wiring = read_discrete(circuit, is_dense=True)  # it has fewer terms
        owners, inner = _split(wiring)
    shape = [*(wiring.sizes[k] for k in inner), sum(wiring.shape) + 2 * len(inner) + 1]
    check_size("This CP decomposition", shape, wiring.dtype.itemsize, "Keep it as a circuit.")

    values, rank = wiring.enumerate(inner), math.prod(wiring.sizes[k] for k in inner)
    others = set(range(len(wiring.tensors))) - set(owners.values())
    parts = [wiring.entries(*wiring.tensors[k], values) for k in sorted(others)]
    weights = wiring.product(parts, (rank,))
    if is_deep and len(kept := lift(weights).mantissa.nonzero()[:, 0]):
        weights, rank = weights[kept], len(kept)
        values = {label: value[kept] for label, value in values.items()}
    factors = []
    for leg, count in zip(wiring.legs, wiring.shape, strict=True):
        if leg in owners:
            states = {leg: torch.arange(count, device=wiring.device)[:, None]}
            tensor, labels = wiring.tensors[owners[leg]]
            chosen = {label: states.get(label, values.get(label)) for label in labels}
            factor = wiring.entries(tensor, labels, chosen)  # type: ignore[arg-type]
        else:
            factor = wiring.identity(count)[:, values[leg]]
        factors.append(wiring.product([factor], (count, rank)))
    weights, *plain = share_scale([weights, *factors], wiring.log_scale, wiring.dtype)
    return CP(plain, weights)


def _split(wiring: Wiring) -> tuple[dict[int, int], list[int]]:
    """Return the tensor that is the factor of each leg that has one, and all other labels."""
    legs, owners = set(wiring.legs), {}
    for number, (_, labels) in enumerate(wiring.tensors):
        if len(own := legs.intersection(labels)) == 1:
            owners[own.pop()] = number
    inner = [k for k in range(len(wiring.sizes)) if k not in owners]
    return owners, [k for k in inner if k in legs or wiring.sizes[k] > 1]
