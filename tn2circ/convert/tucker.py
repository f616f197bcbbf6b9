"""A Tucker decomposition is `Sum(Kronecker(tables))`."""

import math

from tn2circ.circuit import Circuit
from tn2circ.convert.reading import read_discrete
from tn2circ.convert.sources import Source, check_single, to_circuit
from tn2circ.convert.wiring import Wiring
from tn2circ.layers import Kronecker, Sum
from tn2circ.leaves import Indicator, Table
from tn2circ.limits import collector_paused
from tn2circ.networks import Tucker
from tn2circ.networks.dense import check_dense
from tn2circ.scaled import Labels, Numbers, share_scale

_SMALL_CORE_BITS = 20


@to_circuit.register
def _(tucker: Tucker) -> Circuit:
    factors = dict(zip(tucker.modes, tucker.factors, strict=True))
    leaves = [
        Table(mode, factors[mode]) if mode in factors else Indicator(mode, rank)
        for mode, rank in enumerate(tucker.ranks)
    ]
    return Circuit(Sum(tucker.core.reshape(1, -1), Kronecker(*leaves)))


@collector_paused()
def to_tucker(source: Source) -> Tucker:
    """Return the Tucker decomposition of a source, exactly, with a mode for each variable in order.

    The circuit's tables are the factors, and the rest contracts into the core.
    """
    check_single(circuit := to_circuit(source), "Tucker decomposition")
    wiring = read_discrete(circuit)
    sizes, dtype = wiring.sizes, wiring.dtype
    legs = set(wiring.legs)
    owners = {
        labels[0]: number
        for number, (_, labels) in enumerate(wiring.tensors[1:], 1)  # the first is the root
        if len(labels) == 2 and labels[0] in legs
    }
    # Only a core is left, and it has an axis for each mode.
    is_read_off = (
        len(wiring.tensors) - len(owners) == 1 == len(sizes) - len(owners) - len(wiring.legs)
    )
    if not is_read_off:
        bits = sum(map(math.log2, _ranks(wiring, owners)))
        # Tables wider than their states enlarge the core, so they stay only while it is small.
        owners = (owners if bits <= _SMALL_CORE_BITS else {}) | _thin_factors(wiring)
    ranks = _ranks(wiring, owners)
    check_dense("The core of this Tucker decomposition", ranks, dtype)

    taken = set(owners.values())
    rest = [tensor for k, tensor in enumerate(wiring.tensors) if k not in taken]
    factors: dict[int, Numbers] = {}
    axes: list[Labels] = []
    for mode, leg in enumerate(wiring.legs):
        labels: Labels = (leg,)
        if leg in owners:
            tensor = wiring.tensors[owners[leg]]
            labels = tuple([k for k in tensor[1] if k != leg])
            factors[mode] = wiring.contract([tensor], (leg, *labels)).reshape(sizes[leg], -1)
        elif not is_read_off:
            factors[mode] = wiring.identity(sizes[leg])
        axes.append(labels)

    # Each mode gets labels of its own, tied to the circuit's by identities.
    output, seen = [], set()
    for label in (k for labels in axes for k in labels if sizes[k] > 1):
        if label in seen or not any(label in labels for _, labels in rest):
            output.append(wiring.new_label(sizes[label]))
            rest.append((wiring.identity(sizes[label]), (label, output[-1])))
        else:
            output.append(label)
        seen.add(label)
    core = wiring.contract(rest, tuple(output)) if rest else wiring.identity(1)
    core, *plain = share_scale([core, *factors.values()], wiring.log_scale, dtype)
    return Tucker(core.reshape(ranks), plain, modes=list(factors))


def _thin_factors(wiring: Wiring) -> dict[int, int]:
    """Return the tensor on each leg whose other axes have fewer entries than the leg has states."""
    legs, owners = set(wiring.legs), {}
    for number, (tensor, labels) in enumerate(wiring.tensors):
        own = legs.intersection(labels)
        if len(own) == 1 and math.prod(tensor.shape) < wiring.sizes[leg := own.pop()] ** 2:
            owners[leg] = number
    return owners


def _ranks(wiring: Wiring, owners: dict[int, int]) -> list[int]:
    return [
        math.prod(wiring.tensors[owners[leg]][0].shape) // states if leg in owners else states
        for leg, states in zip(wiring.legs, wiring.shape, strict=True)
    ]
