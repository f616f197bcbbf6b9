"""A structured circuit as a tree network: one product and one dense weight for each scope.

Layers that share a scope are merged. Conversions, sampling and the test of
determinism all read this form, and so work on any structured circuit.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from tn2circ.engine.store import Snapshot
from tn2circ.engine.terms import Constants, Terms, constants, identity, spell_out
from tn2circ.graph.nodes import Add, Einsum, Graph, OneHot
from tn2circ.graph.scopes import Scope, Scopes, size
from tn2circ.limits import check_size
from tn2circ.scaled import Numbers, UnitScaled, lift


class Region(NamedTuple):
    """`terms @ weight`, where a weight of None is the identity.

    The terms are the Hadamard or Kronecker product of the children, which are
    earlier regions. At a leaf they are the variable's indicators, or the units
    of its continuous `leaves`, which are nodes of the graph.
    """

    children: tuple[int, ...]
    is_hadamard: bool
    num_terms: int
    weight: Numbers | None
    variable: int | None = None
    leaves: tuple[int, ...] = ()

    @property
    def num_units(self) -> int:
        return self.num_terms if self.weight is None else self.weight.shape[1]


class _Block(NamedTuple):
    """A node as a linear map of some consecutive terms of its region."""

    start: int
    num_terms: int
    weight: Numbers | None


def find_regions(graph: Graph, scopes: Scopes, snapshot: Snapshot) -> list[Region]:
    """Return the regions of a structured graph that has variables, the root last."""
    regions = dict(each_region(graph, scopes, snapshot, constants(graph, snapshot)))
    return [regions[number] for number in range(len(regions))]


def each_region(
    graph: Graph, scopes: Scopes, snapshot: Snapshot, value: Constants
) -> Iterator[tuple[int, Region]]:
    """Yield those regions and their numbers, each after its children, given the constants."""
    return iter(_Merger(graph, scopes, snapshot, value))


class _Merger:
    def __init__(self, graph: Graph, scopes: Scopes, snapshot: Snapshot, value: Constants) -> None:
        self.graph, self.scopes, self.snapshot, self.value = graph, scopes, snapshot, value
        self.regions: list[Region] = []
        self._places: dict[int, tuple[int, int]] = {}  # a node's region, and its first unit there

    def __iter__(self) -> Iterator[tuple[int, Region]]:
        graph, scopes, snapshot = self.graph, self.scopes, self.snapshot
        root = len(graph) - 1
        members: dict[Scope, list[int]] = defaultdict(list)
        self._exported = {root}
        for number, (node, scope) in enumerate(zip(graph, scopes, strict=True)):
            if scope:
                members[scope].append(number)
                self._exported.update([k for k in node.inputs if scopes[k] != scope])
        groups = [members[scope] for scope in sorted(members, key=size)]
        if len(groups) == 1 and isinstance(graph[root].op, Einsum):
            # A CP or Tucker tensor of one mode keeps its factor apart from its weights.
            self._exported.update(graph[root].inputs)
            groups = [groups[0][:-1], [root]]
        total = 0  # a contraction's weight is far larger written out, so they can add up
        for group in groups:
            self._merge(group)
            if (weight := self.regions[-1].weight) is not None:
                total += math.prod(weight.shape)
                check_size("Writing out this circuit's weights", [total], snapshot.dtype.itemsize)
            # Only now are the children final, because a product may have repeated their units.
            yield from [(k, self.regions[k]) for k in self.regions[-1].children]
        yield len(self.regions) - 1, self.regions[-1]

    def _merge(self, members: list[int]) -> None:
        graph, blocks = self.graph, dict[int, _Block]()
        terms = {
            k: spell_out(graph, self.scopes, k, self.value, self.snapshot)
            for k in members
            if isinstance(graph[k].op, Einsum)
        }
        products = {k: t for k, t in terms.items() if t.factors[0].node in self._places}
        leaves = [k for k in members if graph[k].variable is not None]
        total = 0
        for k in products or leaves:
            count = products[k].num_terms if products else graph[k].op.num_units
            start = 0 if isinstance(graph[k].op, OneHot) else total
            blocks[k] = _Block(start, count, terms[k].weight if products else None)
            total = start + count
        for k in members:
            if isinstance(graph[k].op, Add):
                blocks[k] = _Block(0, total, self._sum([blocks[j] for j in graph[k].inputs], total))
            elif k not in blocks:
                block = blocks[terms[k].factors[0].node]
                blocks[k] = block._replace(weight=_compose(block.weight, terms[k].weight))

        exported, first = [k for k in members if k in self._exported], 0
        for k in exported:
            self._places[k], first = (len(self.regions), first), first + graph[k].op.num_units
        weight = blocks[exported[0]].weight
        if len(exported) > 1 or blocks[exported[0]].num_terms < total:
            weight = UnitScaled.cat([self._sum([blocks[k]], total) for k in exported], dim=1)
        if products:
            self.regions.append(self._product(list(products.values()), total, weight))
        else:
            self.regions.append(Region((), True, total, weight, graph[leaves[0]].index, (*leaves,)))

    def _product(self, products: list[Terms], total: int, weight: Numbers | None) -> Region:
        first = products[0]
        children = tuple([self._places[factor.node][0] for factor in first.factors])
        widths = [self.regions[child].num_units for child in children]
        own_widths = [self.graph[factor.node].op.num_units for factor in first.factors]
        if (
            len(products) == 1
            and widths == own_widths
            and (first.is_kronecker or first.is_hadamard)
        ):
            return Region(children, first.is_hadamard, total, weight)

        parts = defaultdict(list)
        for product in products:
            every = torch.arange(product.num_terms, device=self.snapshot.device)
            for factor in product.factors:
                child, start = self._places[factor.node]
                parts[child].append(start + product.units(factor, every))
        units = [torch.cat(parts[child]) for child in children]
        size = math.prod(widths)
        if size <= total**2 and not all(product.is_hadamard for product in products):
            index = torch.zeros_like(units[0])
            for width, unit in zip(widths, units, strict=True):
                index = index * width + unit
            return Region(children, False, size, self._scatter([(index, weight)], size))
        # Each child repeats its units, so as to have one for each term.
        for child, unit in zip(children, units, strict=True):
            region = self.regions[child]
            dense = self._dense(region.weight, region.num_terms)
            check_size("A layer's weight, written out,", [region.num_terms, total], 24)
            self.regions[child] = region._replace(weight=dense[:, unit])
        return Region(children, True, total, weight)

    def _sum(self, blocks: list[_Block], total: int) -> UnitScaled:
        device = self.snapshot.device
        rows = [torch.arange(b.start, b.start + b.num_terms, device=device) for b in blocks]
        return self._scatter(
            [(r, block.weight) for r, block in zip(rows, blocks, strict=True)], total
        )

    def _scatter(self, parts: list[tuple[Tensor, Numbers | None]], total: int) -> UnitScaled:
        """Return the sum of weights whose rows go to the given places among `total`."""
        weights = UnitScaled.cat([lift(self._dense(weight, len(rows))) for rows, weight in parts])
        check_size("A layer's weight, written out,", [total, weights.shape[1]], 24)
        return weights.add_at(torch.cat([rows for rows, _ in parts]), total)

    def _dense(self, weight: Numbers | None, size: int) -> Numbers:
        return identity(size, self.snapshot) if weight is None else weight


def _compose(first: Numbers | None, second: Numbers | None) -> Numbers | None:
    if first is None or second is None:
        return second if first is None else first
    return (lift(first)[None] @ lift(second)[None])[0]
