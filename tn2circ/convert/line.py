"""A circuit's tensors laid out along a line of sites, from which cores are read."""

import itertools
import math
from collections import Counter

from torch import Tensor

from tn2circ.circuit import Circuit
from tn2circ.convert.reading import read_discrete, read_weights
from tn2circ.convert.wiring import Wiring
from tn2circ.limits import check_size
from tn2circ.scaled import Labels, Numbers

_MAX_BITS = 400  # of a rank in an estimate, so that sizes stay floats


class Line:
    """The tensors of each site. A label on several sites crosses every cut between them.

    Attributes:
        own: for each site, the label of its variable, and then those of its hidden legs.
        ends: the labels of the bond before the first site, and of that after the last.
    """

    def __init__(self, circuit: Circuit) -> None:
        wiring = read_weights(circuit)
        if not (wiring and (sites := _sites_of_legs(wiring))):
            wiring = read_discrete(circuit)
            sites = _place(wiring)
        self.wiring = wiring
        self.tensors: list[list[tuple[Numbers, Labels]]] = [[] for _ in wiring.legs]
        for tensor, site in zip(wiring.tensors, sites, strict=True):
            self.tensors[site].append(tensor)
        self.own = [[leg] for leg in wiring.legs]
        self.ends: tuple[Labels, Labels] = (), ()
        spans = self._spans()
        for label in wiring.long(dict.fromkeys([*wiring.hidden, wiring.output])):
            self.own[spans.get(label, (0, 0))[0]].append(label)

    def close(self) -> bool:
        """Take the bonds between the end sites the short way, as a ring does; False if none."""
        wiring, first, last = self.wiring, self.tensors[0], self.tensors[-1]
        uses = Counter([k for _, labels in wiring.tensors for k in labels])
        # With two sites both bonds join the ends, and the closing one comes before the leg.
        starts = [k for _, labels in first for k in labels]
        if len(self.tensors) <= 2:
            starts = list(itertools.takewhile(wiring.legs[0].__ne__, starts)) * (first is not last)
        shared = [k for k in starts if uses[k] == 2 and any(k in labels for _, labels in last)]
        copies = {k: wiring.new_label(wiring.sizes[k]) for k in wiring.long(shared)}
        last[:] = [(tensor, tuple([copies.get(k, k) for k in labels])) for tensor, labels in last]
        self.ends = tuple(copies), tuple(copies.values())
        return bool(copies)

    def rank_bits(self) -> list[float]:
        """Return log2 of the rank at each cut, ends included."""
        changes = [0.0] * (len(self.own) + 1)
        for label, (first, last) in self._spans().items():
            if first < last:
                changes[first + 1] += (bits := math.log2(self.wiring.sizes[label]))
                changes[last + 1] -= bits
        return list(itertools.accumulate(changes))

    def num_entries(self, rank_bits: list[float]) -> int:
        """Return the size of the cores that have these ranks."""
        ranks, sizes = [2 ** min(bits, _MAX_BITS) for bits in rank_bits], self.wiring.sizes
        states = [math.prod([sizes[k] for k in own]) for own in self.own]
        return round(sum([a * d * b for a, d, b in zip(ranks, states, ranks[1:], strict=False)]))

    def cores(self, what: str) -> list[Tensor]:
        """Return the cores (left, state * hidden, right); the wiring keeps their scale."""
        wiring, spans = self.wiring, self._spans()
        size = self.num_entries(self.rank_bits())
        check_size(what, [size], wiring.dtype.itemsize, "Keep it as a circuit.")
        cores, left = [], self.ends[0]
        for site, (tensors, own) in enumerate(zip(self.tensors, self.own, strict=True)):
            present = dict.fromkeys([k for _, labels in tensors for k in labels])
            crossing = wiring.long(dict.fromkeys([*left, *own, *present]))
            right = tuple([k for k in crossing if spans[k][1] > site])
            axes = (left, tuple(own), right if site < len(self.own) - 1 else self.ends[1])
            labels = tuple([k for k in dict.fromkeys(sum(axes, ())) if k in present])
            values = wiring.contract(tensors, labels) if tensors else wiring.identity(1)
            cores.append(_embed(wiring.plain(values), labels, axes, wiring.sizes))
            left = right
        return cores

    def _spans(self) -> dict[int, tuple[int, int]]:
        """Return the first and last site of each label."""
        spans: dict[int, tuple[int, int]] = {}
        for site, (tensors, own) in enumerate(zip(self.tensors, self.own, strict=True)):
            for k in itertools.chain(own, *[labels for _, labels in tensors]):
                spans[k] = (spans[k][0] if k in spans else site, site)
        return spans


def _sites_of_legs(wiring: Wiring) -> list[int] | None:
    """Return the site of each tensor, if each has exactly one leg."""
    legs = {leg: site for site, leg in enumerate(wiring.legs)}
    sites = [[legs[k] for k in labels if k in legs] for _, labels in wiring.tensors]
    return [own[0] for own in sites] if all([len(own) == 1 for own in sites]) else None


def _place(wiring: Wiring) -> list[int]:
    """Return a site for each tensor, near which its bonds are short."""
    sites: list[int] = []
    legs = {leg: site for site, leg in enumerate(wiring.legs)}
    for (tensor, labels), children, parent in zip(
        wiring.tensors, wiring.children, wiring.parents, strict=True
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
