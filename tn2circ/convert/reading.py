"""A circuit read as labelled tensors: its own arrays if it only contracts, or else its regions."""

import itertools
import math
from collections import Counter

import torch

from tn2circ.circuit import Circuit
from tn2circ.convert.sources import check_has_variables
from tn2circ.convert.wiring import Wiring
from tn2circ.engine.evaluate import evaluate
from tn2circ.engine.regions import Region, find_regions
from tn2circ.engine.terms import constants
from tn2circ.graph.nodes import Einsum, OneHot, operands_of
from tn2circ.limits import check_size
from tn2circ.scaled import Labels


def read_weights(circuit: Circuit) -> Wiring | None:
    """Return a circuit's own weights, or None if its layers are added, shared or reshaped.

    The result has no regions, `children` or `parents`.
    """
    if not circuit.scope:
        return None
    expression = circuit.expression
    graph, scopes = expression.graph, expression.structure.scopes
    wiring = Wiring(circuit.dtype, circuit.device, circuit.log_scale, [])
    sizes, value = wiring.sizes, constants(graph, circuit.snapshot())
    uses = Counter([k for node in graph for k in node.inputs])
    legs: dict[int, int] = {}
    wiring.output = wiring.new_label(circuit.num_outputs)
    stack: list[tuple[int, Labels, bool]] = [(len(graph) - 1, (wiring.output,), False)]
    while stack:
        number, labels, is_conjugated = stack.pop()
        node = graph[number]
        if isinstance(op := node.op, Einsum) and uses[number] <= 1:
            output, labels = [k for k in op.output if op.sizes[k] > 1], wiring.long(labels)
            if [op.sizes[k] for k in output] != [sizes[k] for k in labels]:
                return None
            names = dict(zip(output, labels, strict=True))
            for k, size in enumerate(op.sizes):
                if k not in names:
                    names[k] = wiring.new_label(size)
            stack += [
                (child, tuple([names[k] for k in axes]), flag != is_conjugated)
                for child, axes, flag in reversed(operands_of(node))
            ]
        elif not scopes[number]:
            tensor = value(number)
            wiring.tensors.append((tensor.conj() if is_conjugated else tensor, labels))
        elif isinstance(op, OneHot) and len(labels) == 1 and node.index not in legs:
            legs[node.index] = labels[0]
        else:
            return None
    if len({wiring.output, *legs.values()}) <= len(legs):  # some share a label
        return None
    wiring.legs = [legs[k] for k in expression.num_states]
    wiring.hidden = [legs[k] for k in expression.hidden]
    return wiring


def read_discrete(circuit: Circuit, is_dense: bool = False) -> Wiring:
    """Return the wiring of a discrete circuit; with `is_dense`, as one tensor."""
    wiring = read(circuit, is_dense or not circuit.is_structured)
    _separate_legs(wiring)
    return wiring


def read(circuit: Circuit, is_dense: bool = False) -> Wiring:
    """Return a tensor for each region, whose legs may still share labels."""
    regions = read_regions(circuit, is_dense)
    wiring = Wiring(circuit.dtype, circuit.device, circuit.log_scale, regions)
    _label(wiring, {variable: site for site, variable in enumerate(circuit.num_states)})
    return wiring


def read_regions(circuit: Circuit, is_dense: bool) -> list[Region]:
    check_has_variables(circuit)
    if is_dense:
        return _dense_regions(circuit)
    expression = circuit.expression
    return find_regions(expression.graph, expression.structure.scopes, circuit.snapshot())


def _label(wiring: Wiring, sites: dict[int, int]) -> None:
    regions, new_label = wiring.regions, wiring.new_label
    spans: dict[int, tuple[int, int]] = {}  # a region of hidden legs alone has none
    for number, region in enumerate(regions):
        if region.variable in sites:
            spans[number] = (sites[region.variable],) * 2
        elif below := [spans[k] for k in region.children if k in spans]:
            spans[number] = min(first for first, _ in below), max(last for _, last in below)

    hidden: dict[int, int] = {}
    wiring.legs, wiring.output = [0] * len(sites), new_label(regions[-1].num_units)
    # For each region: the label of its units, and the nearest tensor above it.
    above: dict[int, tuple[int, int | None]] = {len(regions) - 1: (wiring.output, None)}
    for number, region in reversed(list(enumerate(regions))):
        (label, parent), weight = above.pop(number), region.weight
        widths = [regions[k].num_units for k in region.children]
        if weight is None and (parent is None or not region.is_hadamard):
            weight = wiring.identity(region.num_terms)
        inputs = [label]
        if weight is not None:
            inputs = list(map(new_label, [region.num_terms] if region.is_hadamard else widths))
            wiring.tensors.append((weight, (*inputs, label)))
            wiring.parents.append(parent)
            under = [*zip(region.children, widths, strict=True)] or [(number, region.num_terms)]
            wiring.children.append([(*spans[k], width) for k, width in under if k in spans])
            parent = len(wiring.tensors) - 1
        if region.variable in sites:
            wiring.legs[sites[region.variable]] = inputs[0]
        elif region.variable is not None:
            hidden[region.variable] = inputs[0]
        for child, own in zip(region.children, itertools.cycle(inputs)):
            above[child] = (own, parent)
    wiring.hidden = [hidden[k] for k in sorted(hidden, reverse=True)]


def _separate_legs(wiring: Wiring) -> None:
    """Give a label of its own to each leg that shares one, as in a Hadamard of indicators."""
    places = [[wiring.output], wiring.legs, wiring.hidden, *(a for _, a in wiring.tensors)]
    uses = Counter(itertools.chain(*places))
    for site, leg in enumerate(wiring.legs):
        if uses[leg] > 2:
            size = wiring.sizes[leg]
            wiring.legs[site] = wiring.new_label(size)
            wiring.tensors.append((wiring.identity(size), (wiring.legs[site], leg)))
            wiring.children.append([(site, site, size)])
            wiring.parents.append(None)


def _dense_regions(circuit: Circuit) -> list[Region]:
    """Return the regions of the circuit's dense tensor, which any discrete circuit has."""
    counts = circuit.expression.num_states
    what = "A circuit that is not structured converts through its dense tensor, which"
    check_size(what, [*counts.values(), circuit.columns.count + 3], 8)
    total = math.prod(counts.values())
    x = torch.zeros(total, circuit.columns.count, dtype=torch.long, device=circuit.device)
    rows, place = torch.arange(total, device=circuit.device), total
    for variable, count in counts.items():
        place //= count
        x[:, variable] = rows // place % count
    with torch.no_grad():
        (values,) = evaluate([circuit.expression], circuit.storage, x)
    leaves = [Region((), True, count, None, variable) for variable, count in counts.items()]
    return [*leaves, Region(tuple(range(len(leaves))), False, total, values)]
