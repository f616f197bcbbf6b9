"""Reduced density matrices, and the entanglement across a cut."""

import math
from collections.abc import Iterable
from numbers import Real

from torch import Tensor

from tn2circ.arrays import as_finite
from tn2circ.convert.sources import Source
from tn2circ.convert.tensor_train import stored_cores
from tn2circ.engine.terms import contract
from tn2circ.graph.expressions import Base, Expression, Integral, Square
from tn2circ.graph.nodes import Identity, Node, OneHot
from tn2circ.graph.weaving import BRA, KET, Factor, centred, density_graph, weave
from tn2circ.limits import check_size
from tn2circ.physics.spectra import spectra
from tn2circ.physics.states import FEWER, State, at_most_one, constant, divide
from tn2circ.physics.trains import walk

_MAX_DENSE_PURITY = 2**8  # joint states; their matrix is cheaper than four copies of the state
_NEAR_ONE = 0.01  # for an order this near, rounding would show in the plain formula


def reduced_density_matrix(state: Source, sites: Iterable[int] | int) -> Tensor:
    """Return the density matrix of some sites, of trace 1. It is differentiable.

    Its rows are the ket's states, with the first listed site slowest.
    """
    state = State(state)
    return _density_matrix(state, state.sites(sites)).to(state.circuit.dtype)


def purity(state: Source, sites: Iterable[int] | int | None = None, *, log: bool = False) -> Tensor:
    """Return tr(rho^2) of some sites or of all, or with `log`, its logarithm. It is differentiable.

    Cost:
        On a train of rank r, O(n d r^3) for a few sites or for all on one side of a cut, and
        else O(n d^2 r^5).
    """
    state = State(state)
    chosen = state.sites(sites)
    if state.is_pure and 2 * len(chosen) > len(state.num_states) and all(state.num_states.values()):
        chosen = sorted(set(state.num_states).difference(chosen))  # the rest is as pure
    if sum([math.log2(state.num_states[site]) for site in chosen]) <= math.log2(_MAX_DENSE_PURITY):
        matrix = _density_matrix(state, chosen)
        value = (matrix * matrix.conj()).real.sum().log()
    elif (cut := _cut_beside(state, chosen)) and stored_cores(state.circuit):
        value = spectra(state, [cut]).square().sum().log()
    else:
        norm = state.norm()
        total = contract(state.prepared(_squared, frozenset(chosen)), state.circuit.storage, 0.0)
        value = divide(total, norm * norm).log_abs()[0]
    value = at_most_one(value)
    return (value if log else value.exp()).to(state.circuit.dtype.to_real())


def entanglement_spectrum(state: Source, cut: int) -> Tensor:
    """Return the eigenvalues of the density matrix of a pure state's first `cut` sites.

    They are the squared Schmidt values, largest first, and sum to 1. They are differentiable.
    """
    state = State(state)
    return spectra(state, [cut])[0].to(state.circuit.dtype.to_real())


def entanglement_entropy(state: Source, cut: int | None = None, *, alpha: float = 1.0) -> Tensor:
    """Return the entropy in nats of a pure state's first `cut` sites. It is differentiable.

    Args:
        cut: None gives all n - 1 inner cuts, for the price of one.
        alpha: the order of a Renyi entropy, above 0 and up to inf. 1 is von Neumann's.
    """
    if not isinstance(alpha, Real):
        alpha = as_finite(alpha, "alpha")
    if not alpha > 0:
        raise ValueError(f"alpha must be above 0, not {alpha}. The von Neumann entropy has 1.")
    state = State(state)
    weights = spectra(state, range(1, len(state.num_states)) if cut is None else [cut])
    logs = weights.masked_fill(weights == 0, 1).log()
    if alpha == 1:
        result = -(weights * logs).sum(1)
    elif alpha == math.inf:
        result = -logs[:, 0]
    elif abs(alpha - 1) < _NEAR_ONE:
        result = (weights * ((alpha - 1) * logs).expm1()).sum(1).log1p() / (1 - alpha)
    else:
        result = (alpha * logs).masked_fill(weights == 0, -math.inf).logsumexp(1) / (1 - alpha)
    return (result if cut is None else result[0]).abs().to(state.circuit.dtype.to_real())


def _cut_beside(state: State, sites: list[int]) -> int | None:
    """Return the cut that has these sites on one side and all others on the other, if any."""
    positions, count = state.positions(sites), len(state.num_states)
    if max(positions) == len(sites) - 1:
        return len(sites)
    return min(positions) if min(positions) == count - len(sites) else None


def _density_matrix(state: State, sites: list[int]) -> Tensor:
    sizes = [state.num_states[site] for site in sites]
    check_size("This density matrix", sizes * 2, 64, FEWER)
    if (flat := walk(state, lambda train: train.density(state.positions(sites)))) is None:
        flat = state.average(state.prepared(_open_legs, tuple(sites)), state.circuit.storage)
    matrix = flat.view(math.prod(sizes), -1)
    matrix = matrix + matrix.mH
    return matrix / matrix.diagonal().real.sum()


def _open_legs(state: Expression, sites: tuple[int, ...]) -> Expression:
    sizes = [state.num_states[site] for site in sites]
    leaves = {
        site: [
            Factor(Node(Identity(size)), (k, KET)),
            Factor(Node(Identity(size)), (len(sites) + k, BRA)),
        ]
        for k, (site, size) in enumerate(zip(sites, sizes, strict=True))
    }
    return constant(weave(centred(density_graph(state, leaves)), leaves, sizes * 2, FEWER))


def _squared(state: Expression, sites: frozenset[int]) -> Expression:
    """Return the sum of |rho|^2, with each (ket, bra) as the state of one variable."""
    nodes = [
        node if node.variable is None else Node(OneHot(node.op.num_units), (), node.index)
        for node in density_graph(state, sites)
    ]
    return Integral(Square(Base(nodes, {k: state.num_states[k] ** 2 for k in sites})), sites)
