"""Circuits that are chains, and when the fused kernels should serve them."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import numpy as np
import torch
from torch import Tensor

from tn2circ.arrays import upload
from tn2circ.engine import processes  # noqa: F401  # it notes the process, ahead of any fork
from tn2circ.engine.gpu import GpuChain
from tn2circ.engine.gpu.masks import Masked
from tn2circ.engine.seeds import pull_back
from tn2circ.engine.short_chain import ShortChain
from tn2circ.engine.store import Snapshot
from tn2circ.engine.switches import may_compile
from tn2circ.graph.chains import Site, find_chains, merge_hidden, sites_to
from tn2circ.graph.expressions import Base, Expression
from tn2circ.graph.nodes import Node, Partial
from tn2circ.scaled.floats import float_format, log2_range

if TYPE_CHECKING:
    from tn2circ.engine.kernels.packed import PackedChain

T = TypeVar("T")
States = Literal["each", "sum", "each and sum"]

# Smaller jobs would not repay compiling. Only the job decides, so results never depend on
# what ran before. A gradient is part of a training loop, which repays it sooner.
MIN_SITES, _MIN_SITES_FOR_GRADIENTS, _MIN_WORK = 65, 12, 2**28
_HOST = "cpu"  # any other device is an accelerator
_MAX_REAL_RANK = 512  # beyond it a matrix leaves the cache, and BLAS is faster
_MAX_SHORT_CORE = 2**14  # entries; with larger cores the plan's overhead no longer shows
_MAX_MASKED_WORK = 2**28  # a site; more hides the plan's launches, and gains by single precision
_MAX_EXPONENT = 2**27  # the kernels' exponents are 32-bit integers


def kernels() -> ModuleType:
    from tn2circ.engine import kernels  # numba takes long to import

    return kernels


def suits_kernels(shapes: np.ndarray, like: Any, work: float, is_gradient: bool = False) -> bool:
    """Return whether the kernels should do `work` multiply-adds on cores of these shapes.

    `like` has the cores' device and dtype.
    """
    min_sites = _MIN_SITES_FOR_GRADIENTS if is_gradient else MIN_SITES
    is_allowed = like.device.type == _HOST and may_compile.get()
    return is_allowed and _is_bound_by_calls(shapes, like.dtype, work, min_sites)


def suits_padding(shapes: np.ndarray, like: Any, num_masks: int = 0) -> bool:
    """Return whether an accelerator's walks should serve these cores, under so many rows' masks."""
    if like.device.type == _HOST:
        return False
    rank = int(shapes[:, 2].max()) * (1 + like.dtype.is_complex)
    return (
        _is_bound_by_calls(shapes, like.dtype, 0, _MIN_SITES_FOR_GRADIENTS)
        and GpuChain.fits(shapes, like.dtype)
        and 2 * num_masks * int(shapes[:, 1].max()) * rank**3 <= _MAX_MASKED_WORK
    )


def _is_bound_by_calls(shapes: np.ndarray, dtype: torch.dtype, work: float, min_sites: int) -> bool:
    is_large = len(shapes) >= min_sites or work >= _MIN_WORK
    return is_large and shapes[:, 2].max() * (1 + dtype.is_complex) <= _MAX_REAL_RANK


def chain_sites(expression: Expression) -> list[Site] | None:
    """Return the sites of a circuit as it was built, if it is a chain."""
    if not isinstance(expression, Base) or expression.hidden:
        return None
    graph = expression.graph
    return expression.memo("sites", lambda: sites_to(find_chains(graph), len(graph) - 1))


def chain_of(
    expression: Expression, snapshot: Snapshot, states: States = "each", is_reversed: bool = False
) -> "Chain | None":
    """Return the chain that a circuit is, as it was built, if it is one."""
    if (sites := chain_sites(expression)) is None:
        return None
    key = (Chain, states, is_reversed, snapshot.dtype)
    return expression.memo(key, lambda: Chain(sites, snapshot, states, is_reversed))


def purified_chain_of(expression: Expression, snapshot: Snapshot) -> "Chain | None":
    """Return the chain whose Gram matrices are those of a circuit with hidden legs, if any."""

    def make() -> Chain | None:
        graph, sizes = merge_hidden(expression.graph)
        is_merged = len(sizes) == len(expression.hidden)
        sites = sites_to(find_chains(graph), len(graph) - 1) if is_merged else None
        return Chain(sites, snapshot, "each", False, sizes) if sites else None

    return (
        expression.memo((purified_chain_of, snapshot.dtype), make)
        if isinstance(expression, Base)
        else None
    )


class Chain:
    """The cores of some sites, in the form that each route takes them.

    Args:
        states: whether a core has each state, only their sum, or the sum as one more.
        is_reversed: whether to run from the output, of which there must be one, to the start.
        hidden: for some variables, how many of a core's states belong to each of their own.

    Attributes:
        shapes: (site, 3), each core's left rank, states and right rank.
        variables: of each site, or -1.
        repeats: of each site, how many of its states belong to each of its variable's.
        weights_bytes: the working memory of one row of `state_weights`.
    """

    def __init__(
        self,
        sites: list[Site],
        snapshot: Snapshot,
        states: States,
        is_reversed: bool,
        hidden: dict[int, int] | None = None,
    ) -> None:
        sites = sites[::-1] if is_reversed else sites
        self._states, self._is_reversed = states, is_reversed
        self._flat = snapshot.block(sites[0].weight.op).flat
        self.shapes = np.array([s.shape[::-1] if is_reversed else s.shape for s in sites])
        self.variables = np.array([site.variable for site in sites])
        self.repeats = np.array([(hidden or {}).get(site.variable, 1) for site in sites])
        if states == "sum":
            self.shapes[:, 1], self.variables[:] = 1, -1
        self.shapes[:, 1] += states == "each and sum"
        sizes = self.shapes.prod(1)
        self.row_work = int(sizes.sum()) * (1 + 3 * snapshot.dtype.is_complex)
        self.gram_work = self.row_work * 2 * int(self.shapes[:, 2].max())
        self.weights_bytes = 64 * int(self.shapes[:, 1].sum())
        self._largest_core = int(sizes.max())
        self._has_tables = any(site.table or site.leaf_axis != "k" for site in sites)

        # Cores are read in place if they can be. Tied ones cannot: threads would share a gradient.
        offsets = np.array([_offset(site.weight, snapshot) for site in sites])
        is_plain = states == "each" and not is_reversed and all(map(_is_stored_as_core, sites))
        is_tied = len({(s.weight.op.group, s.weight.index) for s in sites}) < len(sites)
        self._groups: dict[tuple, list[Site]] = defaultdict(list)
        if is_tied or not is_plain:
            numbers = defaultdict(list)
            for number, site in enumerate(sites):
                key = (site.weight.op, site.table and site.table.op, *site[2:5])
                self._groups[key].append(site)
                numbers[key].append(number)
            order = np.concatenate(list(numbers.values()))
            offsets[order] = sizes[order].cumsum() - sizes[order]
        self._layout = np.column_stack([offsets, self.shapes, self.variables])

    def packed(
        self, snapshot: Snapshot, work: float, is_gradient: bool = False
    ) -> "PackedChain | None":
        """Return the cores as the kernels take them, if they should do a job of this size."""
        if not suits_kernels(self.shapes, snapshot, work, is_gradient):
            return None
        return self.prepared(kernels().PackedChain, snapshot)

    def packed_for_grams(
        self, snapshot: Snapshot, work: float, is_gradient: bool = False
    ) -> "PackedChain | None":
        packed = self.packed(snapshot, work, is_gradient)
        return packed and kernels().precise_enough(packed)

    def suits_padding(self, snapshot: Snapshot) -> bool:
        """Return whether an accelerator's walks should serve this chain."""
        return suits_padding(self.shapes, snapshot)

    def padded(self, snapshot: Snapshot) -> GpuChain | None:
        return self.prepared(GpuChain, snapshot) if self.suits_padding(snapshot) else None

    def masked(self, snapshot: Snapshot, x: Tensor, evidence: Partial) -> Masked | None:
        """Return an accelerator's walks under these rows' evidence, if they suit it."""
        is_suited = not evidence.width and suits_padding(self.shapes, snapshot, len(x))
        padded = self.padded(snapshot) if is_suited else None
        return Masked(padded, x, self.repeats[self.variables >= 0]) if padded else None

    def cores(self, snapshot: Snapshot) -> list[Tensor]:
        """Return each site's core, (left, state, right), which is not to be written to."""
        flat = self._cores(snapshot, snapshot.flats[self._flat])
        places = self._layout[:, :4].tolist()
        return [flat[k : k + a * b * c].view(a, b, c) for k, a, b, c in places]

    def is_short(self, snapshot: Snapshot) -> bool:
        return snapshot.device.type == _HOST and self._largest_core <= _MAX_SHORT_CORE

    def plain(self, snapshot: Snapshot) -> ShortChain | GpuChain | None:
        """Return the walks for jobs that the CPU's kernels do not take."""
        is_short = self.is_short(snapshot)
        return self.prepared(ShortChain, snapshot) if is_short else self.padded(snapshot)

    def pull_back(
        self, snapshot: Snapshot, gradients: Sequence[Tensor], add: Callable[[Tensor], object]
    ) -> bool:
        """Add to `gradients` of the flats what `add` adds to a gradient of the cores.

        Returns False, having added nothing, if that overflowed on its way through a table.
        """
        gradient = gradients[self._flat]
        if not self._groups:
            add(gradient)
            return True
        add(of_cores := gradient.new_zeros(int(self.shapes.prod(1).sum())))
        with torch.enable_grad():
            weights = snapshot.flats[self._flat].clone().requires_grad_()
            cores = self._cores(snapshot, weights)
        (of_weights,) = pull_back(cores, [weights], of_cores)
        if self._has_tables and not of_weights.isfinite().all():
            return False
        gradient += of_weights
        return True

    def add_gradient(
        self, snapshot: Snapshot, gradients: Sequence[Tensor], found: Tensor | None
    ) -> bool:
        """Pull back a gradient of the cores, if one was found."""
        return found is not None and self.pull_back(snapshot, gradients, lambda to: to.add_(found))

    def with_missing_states(self, x: Tensor) -> Tensor:
        """Return rows in which NaN has become the state that stands for the sum."""
        has_variable, last = self.variables >= 0, np.zeros(x.shape[1])
        last[self.variables[has_variable]] = self.shapes[has_variable, 1] - 1
        return torch.where(x.isnan(), upload(last, x.device, x.dtype), x)

    def slots(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the variable and the state of every matrix, site by site."""
        counts = self.shapes[:, 1]
        states = np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
        return self.variables.repeat(counts), states // self.repeats.repeat(counts)

    def state_weights(self, x: Tensor, evidence: Partial, is_soft: bool = True) -> np.ndarray:
        """Return the weight that each row's evidence gives each matrix, as (row, slot)."""
        (variables, states), rows = self.slots(), x.numpy()
        values = rows[:, variables]
        weights = ((values == states) | np.isnan(values)).astype(float)
        if is_soft and evidence.width:
            weights *= rows[:, evidence.first + variables * evidence.width + states]
        weights[:, variables < 0] = 1
        return np.ascontiguousarray(weights)

    def prepared(self, prepare: Callable[[Tensor, np.ndarray], T], snapshot: Snapshot) -> T | None:
        """Return `prepare(flat cores, layout)`, made once, unless the cores cannot be made."""

        def compute() -> T | None:
            weights = snapshot.flats[self._flat]
            if weights.dtype != snapshot.dtype or not self._is_in_range(weights):
                return None
            return prepare(self._cores(snapshot, weights), self._layout)

        return snapshot.memo(prepare, compute, owner=self)

    def _is_in_range(self, weights: Tensor) -> bool:
        """Return whether cores can be made without loss, and the kernels can count their scale."""
        limits, num_sites = float_format(weights.dtype), len(self.shapes)
        is_short = num_sites * (limits.max_exponent + 2 * limits.precision) <= _MAX_EXPONENT
        if is_short and not self._has_tables and self._states == "each":
            return True
        low, high = log2_range(weights)
        if self._has_tables:
            low, high = min(low, 2 * low), max(high, 2 * high)
        return (
            (limits.min_exponent < low or not self._has_tables)
            and high + limits.precision < limits.max_exponent
            and num_sites * (max(-low, high) + limits.precision) <= _MAX_EXPONENT
        )

    def _cores(self, snapshot: Snapshot, weights: Tensor) -> Tensor:
        if not self._groups:
            return weights

        def stack(nodes: list[Node]) -> Tensor:
            index = upload([node.index for node in nodes], weights.device)
            return snapshot.stack(nodes[0].op, [weights] * (self._flat + 1))[index]

        stacks = []
        for (_, table, axes, leaf_axis, (left, states, right)), sites in self._groups.items():
            sizes = {"l": left, "k": table.num_columns if table else states, "r": right}
            cores = stack([site.weight for site in sites]).reshape(-1, *map(sizes.get, axes))  # type: ignore[arg-type]
            output = "nrsl" if self._is_reversed else "nlsr"
            if table is None and leaf_axis == "k":
                cores = torch.einsum(f"n{axes.replace('k', 's')}->{output}", cores)
            else:
                nodes = [site.table for site in sites if site.table]
                tables = stack(nodes) if nodes else weights.new_ones(1, states).diag_embed()
                cores = torch.einsum(f"n{axes},ns{leaf_axis}->{output}", cores, tables)
            if self._states != "each":
                sums = cores.sum(2, keepdim=True)
                cores = sums if self._states == "sum" else torch.cat([cores, sums], 2)
            stacks.append(cores.flatten())
        return torch.cat(stacks)


def _is_stored_as_core(site: Site) -> bool:
    return site.table is None and site.weight_axes == "lkr" and not site.weight.op.transposed


def _offset(weight: Node, snapshot: Snapshot) -> int:
    _, offset, (_, rows, columns) = snapshot.block(weight.op)
    return offset + (weight.index * rows + weight.op.start) * columns
