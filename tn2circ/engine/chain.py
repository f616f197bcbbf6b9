"""Circuits that are chains, and when the fused kernels should serve them."""

from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from tn2circ.engine import processes  # noqa: F401  # it notes the process, ahead of any fork
from tn2circ.engine.short_chain import ShortChain
from tn2circ.engine.store import Snapshot
from tn2circ.engine.terms import identity
from tn2circ.graph.nodes import Einsum, Graph, Node, OneHot, Weight
from tn2circ.scaled import UnitScaled
from tn2circ.scaled.floats import float_format, log2_range

if TYPE_CHECKING:
    from tn2circ.engine.kernels.packed import PackedChain

T = TypeVar("T")

# Smaller jobs would not repay compiling. Only the job decides, so results never depend on
# what ran before. A gradient is part of a training loop, which repays it sooner.
_MIN_SITES, _MIN_SITES_FOR_GRADIENTS, _MIN_WORK = 65, 12, 2**28
_MAX_REAL_RANK = 512  # beyond it a matrix leaves the cache, and BLAS is faster
_MAX_SHORT_CORE = 2**14  # entries; with larger cores the plan's overhead no longer shows
_MAX_INFLATION = 8  # of the parameters, when tables are multiplied into cores
_MAX_EXPONENT = 2**27  # the kernels' exponents are 32-bit integers


class Site(NamedTuple):
    """A sum over the product of the chain so far and a leaf, as a core (left, state, right)."""

    weight: Node
    table: Node | None
    axes: str  # of the weight, among left, leaf unit and right: "lkr", "klr", or "kr" if k is l
    shape: tuple[int, int, int]
    variable: int  # -1 if there is no leaf


def suits_kernels(
    shapes: np.ndarray, like: Snapshot, work: float, min_sites: int | None = None
) -> bool:
    """Return whether the kernels should do `work` multiply-adds on cores of these shapes."""
    return (
        like.device.type == "cpu"
        and (len(shapes) >= (min_sites or _MIN_SITES) or work >= _MIN_WORK)
        and shapes[:, 2].max() * (1 + like.dtype.is_complex) <= _MAX_REAL_RANK
    )


def pack(cores: Tensor, layout: np.ndarray) -> "PackedChain":
    from tn2circ.engine.kernels.packed import PackedChain  # numba takes long to import

    return PackedChain(cores, layout)


class Chain:
    """The sites of a graph, from the first to the output; with `sums_states`, of its integral."""

    def __init__(self, sites: list[Site], snapshot: Snapshot, sums_states: bool) -> None:
        self._sums_states = sums_states
        self._shapes = np.array([site.shape for site in sites])
        variables = np.array([site.variable for site in sites])
        if sums_states:
            self._shapes[:, 1], variables[:] = 1, -1
        sizes = self._shapes.prod(1)
        self._row_work = int(sizes.sum()) * (1 + 3 * snapshot.dtype.is_complex)
        self._widest, self._largest_core = int(self._shapes[:, 2].max()), int(sizes.max())

        # Cores are read in place if they can be. Tied ones cannot: threads would share a gradient.
        offsets = np.array([_offset(site.weight, snapshot) for site in sites])
        is_plain = all(
            s.table is None and s.axes == "lkr" and not s.weight.op.transposed for s in sites
        )
        is_tied = len({(s.weight.op.group, s.weight.index) for s in sites}) < len(sites)
        self._groups: dict[tuple, list[Site]] = defaultdict(list)
        if sums_states or is_tied or not is_plain:
            numbers = defaultdict(list)
            for number, site in enumerate(sites):
                key = (site.weight.op, site.table and site.table.op, site.axes, site.shape)
                self._groups[key].append(site)
                numbers[key].append(number)
            order = np.concatenate(list(numbers.values()))
            offsets[order] = sizes[order].cumsum() - sizes[order]
        self._layout = np.column_stack([offsets, self._shapes, variables])

    def forward(self, snapshot: Snapshot, x: Tensor | None) -> UnitScaled | None:
        """Return the outputs at `x`, or without it the squared norm; None if the plan should."""
        walker: PackedChain | ShortChain | None = None
        if suits_kernels(self._shapes, snapshot, self._work(x)):
            walker = self._prepared(pack, snapshot)
        elif snapshot.device.type == "cpu" and self._largest_core <= _MAX_SHORT_CORE:
            walker = self._prepared(ShortChain, snapshot)
        if walker is None:
            return None
        return walker.squared_norm() if x is None else walker.values(x)

    def backward(
        self, snapshot: Snapshot, x: Tensor | None, adjoint: UnitScaled, gradient: Tensor
    ) -> bool:
        """Add to the gradient of the flat weights and return True, unless the plan should."""
        if not suits_kernels(self._shapes, snapshot, self._work(x), _MIN_SITES_FOR_GRADIENTS):
            return False
        if (packed := self._prepared(pack, snapshot)) is None:
            return False
        of_cores = gradient.new_zeros(int(self._shapes.prod(1).sum())) if self._groups else gradient
        if x is None:
            packed.add_squared_norm_gradients(adjoint, of_cores)
        else:
            packed.add_value_gradients(x, adjoint, of_cores)
        if self._groups:
            with torch.enable_grad():
                weights = snapshot.flats[0].clone().requires_grad_()
                gradient += torch.autograd.grad(self._cores(snapshot, weights), weights, of_cores)[
                    0
                ]
        return True

    def _work(self, x: Tensor | None) -> int:
        return self._row_work * (2 * self._widest if x is None else len(x))

    def _prepared(self, prepare: Callable[[Tensor, np.ndarray], T], snapshot: Snapshot) -> T | None:
        def compute() -> T | None:
            weights = snapshot.flats[0]
            if weights.dtype != snapshot.dtype or not self._is_in_range(weights):
                return None
            return prepare(self._cores(snapshot, weights), self._layout)

        return snapshot.memo((self, prepare), compute)

    def _is_in_range(self, weights: Tensor) -> bool:
        """Return whether cores can be made without loss, and the kernels can count their scale."""
        limits, num_sites = float_format(weights.dtype), len(self._shapes)
        is_short = num_sites * (limits.max_exponent + 2 * limits.precision) <= _MAX_EXPONENT
        if is_short and not self._groups:
            return True
        low, high = log2_range(weights)
        if any(table for _, table, *_ in self._groups):
            low, high = min(low, 2 * low), max(high, 2 * high)
        return (
            limits.min_exponent < low
            and high + limits.precision < limits.max_exponent
            and num_sites * (max(-low, high) + limits.precision) <= _MAX_EXPONENT
        )

    def _cores(self, snapshot: Snapshot, weights: Tensor) -> Tensor:
        if not self._groups:
            return weights

        def stack(nodes: list[Node]) -> Tensor:
            index = torch.tensor([node.index for node in nodes], device=weights.device)
            return snapshot.stack(nodes[0].op, [weights])[index]

        stacks = []
        for (_, table, axes, (left, states, right)), sites in self._groups.items():
            cores = stack([site.weight for site in sites])
            if table is None:
                tables = identity(states, snapshot).to(weights).expand(len(sites), -1, -1)
            else:
                tables = stack([site.table for site in sites if site.table])
            sizes = {"l": left, "k": tables.shape[2], "r": right}
            cores = cores.reshape(-1, *(sizes[axis] for axis in axes))
            tables = tables.sum(1, keepdim=True) if self._sums_states else tables
            equation = "nlr,nsl->nlsr" if axes == "kr" else f"n{axes},nsk->nlsr"
            stacks.append(torch.einsum(equation, cores, tables).flatten())
        return torch.cat(stacks)


def find_sites(graph: Graph) -> list[Site] | None:
    """Return the sites of a graph as it was built, or None if it is no chain of discrete leaves."""

    def leaf_of(node: Node) -> tuple[Node, Node | None] | None:
        if isinstance(node.op, OneHot):
            return node, None
        if isinstance(node.op, Einsum) and len(node.inputs) == 2:
            indicator, table = (graph[k] for k in node.inputs)
            if isinstance(indicator.op, OneHot) and isinstance(table.op, Weight):
                return indicator, table
        return None

    sites, node = [], graph[-1]
    while isinstance(node.op, Einsum) and isinstance(graph[node.inputs[-1]].op, Weight):
        *factors, weight = (graph[k] for k in node.inputs)
        right = node.op.num_units
        if len(factors) == 1 and isinstance(factors[0].op, OneHot):
            first = factors[0]
            sites.append(Site(weight, None, "lkr", (1, first.op.num_units, right), first.index))
            stored = sum(
                s.weight.op.num_units + (s.table.op.num_units if s.table else 0) for s in sites
            )
            is_compact = sum(a * b * c for *_, (a, b, c), _ in sites) <= _MAX_INFLATION * stored
            return sites[::-1] if is_compact else None
        if len(factors) == 1:
            sites.append(Site(weight, None, "lkr", (factors[0].op.num_units, 1, right), -1))
            node = factors[0]
            continue
        position = 1 if leaf_of(factors[1]) else 0
        if len(factors) > 2 or not (leaf := leaf_of(factors[position])):
            return None
        (indicator, table), prefix = leaf, factors[1 - position]
        axes = "kr" if node.op.inputs[0] == node.op.inputs[1] else "lkr" if position else "klr"
        shape = (prefix.op.num_units, indicator.op.num_units, right)
        sites.append(Site(weight, table, axes, shape, indicator.index))
        node = prefix
    return None


def _offset(weight: Node, snapshot: Snapshot) -> int:
    _, offset, (_, rows, columns) = snapshot.block(weight.op)
    return offset + (weight.index * rows + weight.op.start) * columns
