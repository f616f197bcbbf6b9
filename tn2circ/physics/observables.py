"""Expectation values. All are divided by <psi|psi>, and differentiable by state and operators."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tn2circ.arrays import ArrayLike, common_dtype, is_sequence
from tn2circ.convert.sources import Source
from tn2circ.engine.chain import chain_sites
from tn2circ.engine.store import Storage
from tn2circ.engine.terms import contract
from tn2circ.graph.expressions import Expression
from tn2circ.graph.insertions import insert
from tn2circ.graph.weaving import Sandwich, centred, density_graph
from tn2circ.limits import check_size
from tn2circ.physics.operators import for_each_site, read_matrices, read_mpo, with_identity
from tn2circ.physics.states import (
    Place,
    State,
    checked_norm,
    constant,
    dtype_of,
    ratio,
    weight_at,
)
from tn2circ.physics.trains import Train, walk

Operator = ArrayLike  # a matrix (out, in), a Pauli letter, or a mapping from sites to those

_MAX_PADDED = 16  # states of a site that gets an identity, so that all strings share one plan


def expectation(state: Source, operators: Mapping[int, ArrayLike]) -> Tensor:
    """Return the expectation of a product of matrices on different sites, as a scalar.

    Args:
        operators: for some sites, a matrix (out, in) or one of "I", "X", "Y" and "Z".
    """
    if not isinstance(operators, Mapping) or any(map(is_sequence, operators)):
        raise TypeError(
            '`operators` must map single sites to matrices, as {0: "Z", 3: matrix} does. For a '
            "matrix on several sites, take the trace of `reduced_density_matrix` times it."
        )
    state = State(state)
    sites = state.sites(operators)
    matrices = dict(zip(sites, read_matrices([*operators.values()], sites, state), strict=True))
    like = {"dtype": state.circuit.dtype, "device": state.circuit.device}
    sizes = {size for size in state.num_states.values() if 0 < size <= _MAX_PADDED}
    if chain_sites(state.expression):  # its walk needs no plan
        sizes = set()
    identities = {size: torch.eye(size, **like) for size in sizes}
    chosen = {
        site: matrices[site] if site in matrices else identities[size]
        for site, size in state.num_states.items()
        if site in matrices or size in sizes
    }
    # A view for each site gives each a place of its own, wherever the matrices are.
    return _average(state, {site: matrix.T[None, :, :, None] for site, matrix in chosen.items()})


def energy(state: Source, mpo: Any) -> Tensor:
    """Return <psi|H|psi> / <psi|psi>, which has a complex dtype if the state or the MPO has.

    Args:
        mpo: a core (left, out, in, right) for each site. The end cores may lack their outer axis.
            quimb's `MatrixProductOperator` and TeNPy's finite `MPO` serve too.

    Cost:
        O(n d w r^3) on a train of rank r, for an MPO of rank w. On any other tree a layer's
        message grows by a factor of w for each bond of the MPO that leaves its scope.
    """
    state = State(state)
    cores = read_mpo(mpo, state)
    if (extended := with_identity(cores)) is not None:  # one contraction also gives the norm
        sandwich, storage = _prepare(state, dict(zip(state.num_states, extended, strict=True)))
        values = contract(sandwich, storage, 0.0)
        if values.mantissa.all():  # the gradient of a zero needs the norm's scale beforehand
            return ratio(values[0], checked_norm(values[1])).to(dtype_of(storage))
    return _average(state, dict(zip(state.num_states, cores, strict=True)))


def local_expectations(
    state: Source, operator: Operator, *, sites: Iterable[int] | None = None
) -> Tensor:
    """Return the expectation of a matrix on each site in turn, as (site,), from two passes.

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

    Args:
        a, b: as the operator of `local_expectations`. Without `b`, it is `a`.
        connected: whether to subtract <a_i> <b_j>.

    Cost:
        O(n^2 d r^3) on a train of rank r, in O(n) batched products.
    """
    state = State(state)
    chosen = state.sites(sites)
    if not chosen:
        return torch.empty(0, 0, dtype=state.circuit.dtype, device=state.circuit.device)
    named = {"a": a} if b is None else {"a": a, "b": b}
    kinds = [read_matrices(for_each_site(named[k], chosen, k), chosen, state) for k in named]
    count = len(chosen) * len(kinds)
    check_size("This table of correlations", [count, count], 64, "Choose fewer `sites`.")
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
    index = torch.as_tensor(entries, device=pairs.device)
    table = pairs.new_zeros(count**2).index_add(0, index, pairs).view(count, count)
    return singles, order, table + table.T


def _average(state: State, cores: dict[int, Tensor]) -> Tensor:
    """Return the expectation of a chain of cores (left, out, in, right) on some sites."""
    (sandwich, storage), norm = _prepare(state, cores), None
    if chain_sites(state.expression):  # one more walk over the same copy of the parameters
        norm = checked_norm(contract(state.prepared(_sandwich, (), (), (1,)), storage, 0.0))
    return state.average(sandwich, storage, norm)[0].to(dtype_of(storage))


def _prepare(state: State, cores: dict[int, Tensor]) -> tuple[Expression, Storage]:
    storage, places = state.with_arrays(list(cores.values()))
    ranks = (1, *(columns for *_, columns in places))
    return state.prepared(_sandwich, tuple(cores), places, ranks), storage


def _sandwich(
    state: Expression, sites: tuple[int, ...], places: tuple[Place, ...], ranks: tuple[int, ...]
) -> Expression:
    return Sandwich(state, dict(zip(sites, map(weight_at, places), strict=True)), ranks)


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
    lengths = torch.tensor([len(part) for part in parts], device=densities.device)
    terms = densities * torch.cat(parts)
    owners = lengths.new_tensor(order).repeat_interleave(lengths, output_size=len(terms))
    return terms.new_zeros(len(matrices)).index_add(0, owners, terms)
