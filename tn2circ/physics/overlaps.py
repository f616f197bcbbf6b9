"""Inner products of two states."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor

from tn2circ.arrays import check_one_device
from tn2circ.circuit import Circuit
from tn2circ.convert.sources import Source
from tn2circ.convert.tensor_train import stored_cores, to_tensor_train
from tn2circ.engine.chain import chain_sites
from tn2circ.engine.store import Storage
from tn2circ.engine.terms import contract
from tn2circ.errors import IntractableError, format_variables
from tn2circ.graph.expressions import Base, Conjugate, Expression, Integral, Product, Square
from tn2circ.graph.narrowing import narrowed
from tn2circ.graph.weaving import KET, chain_leaves, weave
from tn2circ.networks import TensorTrain
from tn2circ.physics.states import Place, State, at_most_one, divide, weight_at
from tn2circ.scaled import UnitScaled


def overlap(a: Source, b: Source) -> tuple[Tensor, Tensor]:
    """Return the phase of <a|b> and log |<a|b>|, for pure states as given. `a` is conjugated.

    Orthogonal states give 0 and -inf. It is differentiable by both.
    """
    a, b = State(a), State(b)
    for state in (a, b):
        state.check_pure("An overlap", "Use `fidelity`, which takes one mixed state.")
    value = _inner(a, b, is_squared=False)[0]
    log_abs = value.log_abs() + (a.circuit.log_scale + b.circuit.log_scale)
    dtype = torch.promote_types(a.circuit.dtype, b.circuit.dtype)
    return value.mantissa.sgn().to(dtype), log_abs.to(dtype.to_real())


def fidelity(a: Source, b: Source) -> Tensor:
    """Return |<a|b>|^2 of the normalised states, or <a|rho|a> if one of them is mixed."""
    a, b = State(a), State(b)
    if not (a.is_pure or b.is_pure):
        raise IntractableError(
            "Both states are mixed, so their fidelity needs the square root of a density matrix. "
            "On a few sites, compute it from the `reduced_density_matrix` of each."
        )
    norms = a.norm() * b.norm()
    value = at_most_one(divide(_inner(a, b, is_squared=True), norms).log_abs()[0]).exp()
    return value.to(torch.promote_types(a.circuit.dtype, b.circuit.dtype).to_real())


def train_of(state: State) -> TensorTrain:
    """Return the train of a pure state without its `log_scale`, which would swamp smaller ones."""
    if cores := stored_cores(state.circuit):
        return TensorTrain(cores)
    expression = copy.copy(state.expression)
    expression.powers = (0,) * len(expression.powers)
    return to_tensor_train(Circuit.derive(expression, [state.circuit]))


def project(state: State, cores: Sequence[Tensor], is_squared: bool = False) -> UnitScaled:
    """Return <train|state>, or its squared norm, with the train's bonds along the state's tree."""
    storage, places = state.with_arrays([core.conj() for core in cores])
    expression = state.prepared(_projection, places, (1, *(core.shape[2] for core in cores)))
    return _total(expression, storage, is_squared)


def _inner(a: State, b: State, is_squared: bool) -> UnitScaled:
    """Return <a|b> or its squared norm, without the states' `log_scale`."""
    if a.num_states != b.num_states:
        differing = {site for site, _ in a.num_states.items() ^ b.num_states.items()}
        sizes = [state.num_states.get(min(differing)) for state in (a, b)]
        first, second = ({None: "absent", 0: "continuous"}.get(k, f"of size {k}") for k in sizes)
        raise ValueError(
            f"The states differ at the sites {format_variables(differing)}: the first is {first} "
            f"in `a`, but {second} in `b`. Give both the same sites, with the same states."
        )
    check_one_device("states", [a.circuit.device, b.circuit.device])
    if expression := a.prepared(_pairing, b.expression):
        stores = [*a.circuit.storage.stores, *b.circuit.storage.stores]
        return _total(expression, Storage(stores), is_squared)

    # The trees differ, so one state becomes a train. That has no gradient, so they may take turns.
    hosts = [state for state in (a, b) if state.has_gradient or not state.is_pure]
    hosts = hosts or [b if chain_sites(a.expression) else a]
    if 0 in a.num_states.values() or (hosts[1:] and not (a.is_pure and b.is_pure)):
        raise IntractableError(
            "These states split their variables differently, so one must become a train, but "
            "that needs a pure state of discrete sites. Build both on the same variable tree, or "
            "if the other is mixed, pass `to_tensor_train` of the pure one."
        )
    values = []
    for host in hosts:
        train = train_of(a if host is b else b)
        if _has_spare_rank(train):  # several of its bonds may cross one edge of the host's tree
            train = train.compress()
        value = project(host, train.cores, is_squared).times_exp(train.log_scale * (1 + is_squared))
        values.append(value if host is b else value.conj())
    value, last = values[0], values[-1].mantissa
    if len(values) > 1 and last.all():  # a factor of 1, which brings the other state's gradient
        value = UnitScaled(value.mantissa * (last / last.detach()), value.exponent)
    return value


def _has_spare_rank(train: TensorTrain) -> bool:
    ranks = (1, *train.ranks, 1)
    pairs = zip(ranks, train.shape, ranks[1:], strict=False)
    return any(max(left, right) > states * min(left, right) for left, states, right in pairs)


def _total(expression: Expression, storage: Storage, is_squared: bool) -> UnitScaled:
    square = expression.memo(Square, lambda: Square(expression))
    return contract(square if is_squared else expression, storage, 0.0)


def _pairing(a: Expression, b: Expression) -> Expression | None:
    """Return the sum of conj(a) b over all variables, unless their trees are incompatible."""
    total = Integral(Product(Conjugate(a), b), frozenset(a.num_states))
    try:
        return Base(total.build(frozenset()), dict(total.hidden))
    except IntractableError:
        return None


def _projection(state: Expression, places: tuple[Place, ...], ranks: tuple[int, ...]) -> Expression:
    leaves = chain_leaves(dict(zip(state.num_states, map(weight_at, places), strict=True)), (KET,))
    return Base(weave(narrowed(state.graph), leaves, ranks), dict(state.hidden))
