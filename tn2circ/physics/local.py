"""An operator at each site in turn, and at each pair of sites, for the price of a few passes."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from tn2circ.arrays import ArrayLike, common_dtype, upload
from tn2circ.convert.sources import Source
from tn2circ.graph.expressions import Expression
from tn2circ.graph.insertions import insert
from tn2circ.graph.weaving import centred, density_graph
from tn2circ.limits import check_size
from tn2circ.physics.operators import for_each_site, read_matrices
from tn2circ.physics.states import (
    FEWER,
    Place,
    State,
    constant,
    weight_at,
)
from tn2circ.physics.trains import Train, walk

Operator = ArrayLike  # a matrix (out, in), a Pauli letter, or a mapping from sites to those


def local_expectations(
    state: Source, operator: Operator, *, sites: Iterable[int] | None = None
) -> Tensor:
    """Return the expectation of a matrix on each site in turn, as (site,), from two passes.

    It is differentiable by the state and the matrices.

    Args:
        operator: a matrix or Pauli letter for all sites, or a mapping with one for each.
        sites: in the order wanted. The default is all of them.
    """
    state = State(state)
    chosen = state.sites(sites)
    matrices = read_matrices(for_each_site(operator, chosen, "operator"), chosen, state)
    dtype = common_dtype([state.circuit.dtype, *(matrix.dtype for matrix in matrices)])
    if not chosen:
        return torch.empty(0, dtype=dtype, device=state.circuit.device)
    order = list(range(len(chosen)))
    if (flat := walk(state, lambda train: train.site_densities(state.positions(chosen)))) is None:
        expression, order, _ = state.prepared(_insertions, tuple(chosen), (), 0)
        flat = state.average(expression, state.circuit.storage)
    return _traces(flat, order, matrices).to(dtype)


def correlations(
    state: Source,
    a: Operator,
    b: Operator = None,
    *,
    sites: Iterable[int] | None = None,
    connected: bool = False,
) -> Tensor:
    """Return <a_i b_j> for all pairs of sites, as (i, j). The diagonal has the product a b.

    It is differentiable by the state and the matrices.

    Args:
        a, b: as the operator of `local_expectations`. Without `b`, it is `a`.
        sites: in the order wanted. The default is all of them.
        connected: whether to subtract <a_i> <b_j>.

    Cost:
        O(n^2 d r^3) time and O(n d r^2) memory on a train of rank r. The gradient takes
        n times that memory.
    """
    state = State(state)
    chosen = state.sites(sites)
    if not chosen:
        return torch.empty(0, 0, dtype=state.circuit.dtype, device=state.circuit.device)
    named = {"a": a} if b is None else {"a": a, "b": b}
    kinds = [read_matrices(for_each_site(named[k], chosen, k), chosen, state) for k in named]
    count = len(chosen) * len(kinds)
    check_size("This table of correlations", [count, count], 64, FEWER)
    stacks = [torch.stack(matrices) for matrices in zip(*kinds, strict=True)]
    singles, order, table = _pairs(state, chosen, stacks)
    table = table[:: len(kinds), len(kinds) - 1 :: len(kinds)]
    products = [stack[-1] @ stack[0] for stack in stacks]  # they are transposed
    table = table + _traces(singles, order, products).diag()
    if connected:
        table = table - _traces(singles, order, kinds[0]).outer(_traces(singles, order, kinds[-1]))
    return table.to(common_dtype([state.circuit.dtype, *(stack.dtype for stack in stacks)]))


def _pairs(
    state: State, sites: list[int], stacks: list[Tensor]
) -> tuple[Tensor, list[int], Tensor]:
    """Return the sites' flat density matrices, their order, and a table as `Train.pairs` does."""
    positions, count = state.positions(sites), sum(map(len, stacks))

    def query(train: Train, *own: Tensor) -> Tensor:
        table = train.pairs(dict(zip(positions, own, strict=True)))
        return torch.cat([train.site_densities(positions), table.flatten()])

    if (values := walk(state, query, *stacks)) is not None:
        return values[: -(count**2)], list(range(len(sites))), values[-(count**2) :].view(count, -1)
    storage, places = state.with_arrays(stacks)
    expression, order, entries = state.prepared(_insertions, tuple(sites), places, len(stacks[0]))
    values = state.average(expression, storage)
    singles, pairs = values.split([len(values) - len(entries), len(entries)])
    index = upload(entries, pairs.device)
    table = pairs.new_zeros(count**2).index_add(0, index, pairs).view(count, count)
    return singles, order, table + table.T


def _insertions(
    state: Expression, sites: tuple[int, ...], places: tuple[Place, ...], num_kinds: int
) -> tuple[Expression, list[int], np.ndarray]:
    """Return the graph, the position of each site's matrix, and each pair's flat index."""
    positions = {site: position for position, site in enumerate(sites)}
    operators = {
        site: (weight_at(place), tuple(range(k * num_kinds, (k + 1) * num_kinds)))
        for k, (site, place) in enumerate(zip(sites, places, strict=False))
    }
    graph, order, blocks = insert(centred(density_graph(state, positions)), operators)
    entries = [np.add.outer(np.multiply(i, len(sites) * num_kinds), j).ravel() for i, j in blocks]
    flat = np.concatenate([np.empty(0, np.int64), *entries])
    return constant(graph), [positions[site] for site in order], flat


def _traces(densities: Tensor, order: list[int], matrices: list[Tensor]) -> Tensor:
    """Return the trace of each site's density matrix times its operator, which is (in, out)."""
    parts = [matrices[k].flatten() for k in order]
    terms = densities * torch.cat(parts)
    owners = upload(np.repeat(order, [part.numel() for part in parts]), terms.device)
    return terms.new_zeros(len(matrices)).index_add(0, owners, terms)
