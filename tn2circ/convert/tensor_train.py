"""A tensor train is a chain of `Sum(Kronecker(prefix, Indicator))` whose weights are its cores."""

import math
from collections import defaultdict

from torch import Tensor

from tn2circ.circuit import Circuit
from tn2circ.convert.network import Network, read_discrete
from tn2circ.convert.sources import Source, to_circuit
from tn2circ.layers import Kronecker, Layer, Sum
from tn2circ.leaves import Indicator
from tn2circ.limits import check_size
from tn2circ.networks import TensorTrain
from tn2circ.scaled import Labels, Numbers, UnitScaled
from tn2circ.scaled.floats import LN2
from tn2circ.scaled.tensors import centre, lower


@to_circuit.register
def _(train: TensorTrain) -> Circuit:
    layer: Layer | None = None
    for site, core in enumerate(train.cores):
        leaf = Indicator(site, core.shape[1])
        layer = Sum(core.flatten(0, 1).T, Kronecker(layer, leaf) if layer else leaf)
    assert layer
    return Circuit(layer, log_scale=train.log_scale)


def to_tensor_train(source: Source) -> TensorTrain:
    """Return the train of a source, exactly, with a site for each variable in order.

    A chain gives back its own cores, a CP decomposition diagonal ones of its
    rank, and any other circuit a bond for each of its edges that crosses a cut.
    """
    network = read_discrete(to_circuit(source), "tensor train")
    tensors: dict[int, list[tuple[Numbers, Labels]]] = defaultdict(list)
    for tensor, site in zip(network.tensors, _place(network), strict=True):
        tensors[site].append(tensor)
    bonds = _bonds(network, tensors)
    cores, log_scale = [], network.log_scale
    for site, leg in enumerate(network.legs):
        axes = (bonds[site], (leg,), bonds[site + 1])
        present = {label for _, labels in tensors[site] for label in labels}
        own = tuple([label for label in dict.fromkeys(sum(axes, ())) if label in present])
        local = network.contract(tensors[site], own) if tensors[site] else network.identity(1)
        if isinstance(local, UnitScaled) and not local.fits(network.dtype):
            local, exponent = centre(local)
            log_scale += exponent * LN2
        cores.append(_embed(lower(local, network.dtype), own, axes, network.sizes))
    return TensorTrain(cores, log_scale=log_scale)


def _place(network: Network) -> list[int]:
    """Return a site for each tensor, near which its bonds are short."""
    sites: list[int] = []
    legs = {leg: site for site, leg in enumerate(network.legs)}
    for (tensor, labels), children, parent in zip(
        network.tensors, network.children, network.parents, strict=True
    ):
        # A chain's core belongs to its leaf, whatever the ranks.
        singles = [first for first, last, _ in children if first == last]
        singles = [legs[label] for label in labels if label in legs] or singles
        if len(singles) == 1:
            sites.append(singles[0])
            continue
        pulls = [(first, last, math.log(width)) for first, last, width in children]
        if parent is not None:
            if len(singles) == 2 == len(children):
                sites.append(min(singles, key=lambda site: abs(site - sites[parent])))
                continue
            pulls.append((sites[parent], sites[parent], math.log(tensor.shape[1])))
        # The weighted median of the intervals' ends is nearest to them all.
        ends = sorted((end, weight) for *span, weight in pulls for end in span)
        remaining = sum(weight for _, weight in ends) / 2
        sites.append(
            next(
                (end for end, weight in ends if (remaining := remaining - weight) < 0), ends[-1][0]
            )
        )
    return sites


def _bonds(network: Network, tensors: dict[int, list[tuple[Numbers, Labels]]]) -> list[Labels]:
    """Return the labels that cross each cut, ends included."""
    labels = [
        [k for axes in [(leg,), *(axes for _, axes in tensors[site])] for k in axes]
        for site, leg in enumerate(network.legs)
    ]
    last = {label: site for site, own in enumerate(labels) for label in own}
    bonds: list[Labels] = [()]
    total = 0
    for site, own in enumerate(labels):
        crossing = dict.fromkeys([*bonds[-1], *own])
        bonds.append(tuple([k for k in crossing if last[k] > site and network.sizes[k] > 1]))
        total += math.prod(network.sizes[k] for k in (*bonds[-2], network.legs[site], *bonds[-1]))
        what = f"This train, already by site {site},"
        check_size(what, [total], network.dtype.itemsize, "Keep it as a circuit.")
    return bonds


def _embed(values: Tensor, own: Labels, axes: tuple[Labels, ...], sizes: list[int]) -> Tensor:
    """Return the core with these (left, state, right) labels, given its values on its `own`."""
    shape, flat = [math.prod(sizes[k] for k in labels) for labels in axes], sum(axes, ())
    if own == flat:
        return values.reshape(shape)
    # A label on both bonds runs along a diagonal: its stride is the sum of its two strides.
    strides, stride = dict.fromkeys(flat, 0), 1
    for label in reversed(flat):
        strides[label], stride = strides[label] + stride, stride * sizes[label]
    core = values.new_zeros(shape)
    diagonal = core.as_strided([sizes[k] for k in strides], list(strides.values()))
    diagonal.copy_(values.reshape([sizes[k] if k in own else 1 for k in strides]))
    return core
