"""Expectation values of a product of matrices, and of an MPO."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tn2circ.arrays import ArrayLike, is_sequence
from tn2circ.convert.sources import Source
from tn2circ.engine.chain import chain_sites
from tn2circ.engine.store import Storage
from tn2circ.engine.terms import contract
from tn2circ.graph.expressions import Expression
from tn2circ.graph.weaving import Sandwich
from tn2circ.limits import collector_paused
from tn2circ.physics.operators import read_matrices, read_mpo, with_identity
from tn2circ.physics.states import (
    Place,
    State,
    checked_norm,
    dtype_of,
    ratio,
    weight_at,
)

_MAX_PADDED = 16  # states of a site that gets an identity, so that all strings share one plan


@collector_paused()
def expectation(state: Source, operators: Mapping[int, ArrayLike]) -> Tensor:
    """Return the expectation of a product of matrices on different sites, as a scalar.

    It is divided by <psi|psi>, and differentiable by the state and the matrices.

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
    # A chain's walk needs no plan.
    sizes = set() if chain_sites(state.expression) else set(state.num_states.values())
    identities = {size: torch.eye(size, **like) for size in sizes if 0 < size <= _MAX_PADDED}
    chosen = {
        site: matrices[site] if site in matrices else identities[size]
        for site, size in state.num_states.items()
        if site in matrices or size in identities
    }
    # A view for each site gives each a place of its own, wherever the matrices are.
    return _average(state, {site: matrix.T[None, :, :, None] for site, matrix in chosen.items()})


@collector_paused()
def energy(state: Source, mpo: Any) -> Tensor:
    """Return <psi|H|psi> / <psi|psi>, which has a complex dtype if the state or the MPO has.

    It is differentiable by the state and by the MPO's cores.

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
