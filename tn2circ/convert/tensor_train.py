"""A tensor train is a chain of `Sum(Kronecker(prefix, Indicator))` whose weights are its cores.

A purified train has a hidden leg beside each indicator.
"""

import functools
import itertools
import math
from collections.abc import Sequence

from torch import Tensor

from tn2circ import linalg
from tn2circ.circuit import Circuit
from tn2circ.convert.features import split_features
from tn2circ.convert.line import Line
from tn2circ.convert.sources import Source, check_discrete, check_single, to_circuit
from tn2circ.convert.trees import Tree
from tn2circ.engine.chain import chain_sites
from tn2circ.graph.nodes import Weight
from tn2circ.layers import Kronecker, Layer, Sum
from tn2circ.leaves import Hidden, Indicator
from tn2circ.limits import check_size, collector_paused
from tn2circ.networks import PurifiedTrain, TensorTrain
from tn2circ.networks.tensor_train import swept_train
from tn2circ.scaled.floats import double

_SMALL_TRAIN, _LARGE_TRAIN = 2**22, 2**28  # entries; in a small one, redundant ranks do no harm
_MAX_SWEPT_RANK = 1024  # above this, an exact train is not worth making only to truncate it
_MAX_TRIAL_RANK = 256  # where the structure allows too much, ranks that get this far explode


@to_circuit.register
def _(train: TensorTrain | PurifiedTrain) -> Circuit:
    return chain_circuit(train, range(len(train.cores)))


@collector_paused()
def chain_circuit(train: TensorTrain | PurifiedTrain, variables: Sequence[int]) -> Circuit:
    """Return the circuit of a train whose plain sites stand for these variables."""
    prefix: list[Layer] = []
    leaves = getattr(train, "leaves", None)
    for site, core in enumerate(train.cores):
        leaf = (leaves and leaves[site]) or Indicator(variables[site], core.shape[1])
        factors = [*prefix, leaf, *map(Hidden, core.shape[2:-1])]
        product = Kronecker(*factors) if len(factors) > 1 else factors[0]
        prefix = [Sum(core.flatten(0, -2).T, product)]
    return Circuit(prefix[0], log_scale=train.log_scale)


@collector_paused()
def to_tensor_train(
    source: Source, *, max_rank: int | None = None, tol: float = 0.0
) -> TensorTrain:
    """Return the train of a source, with a site for each variable in order.

    By default it is exact. A chain gives back its own cores, a CP decomposition diagonal
    ones, and another circuit a bond for each of its edges that crosses a cut, or its true
    ranks if those would be wasteful. `max_rank` and `tol` truncate as in `TensorTrain.compress`.
    Continuous variables give a train with `leaves`, which is not truncated.
    """
    is_exact = max_rank is None and not tol
    if isinstance(source, TensorTrain):
        if is_exact:
            return TensorTrain(source.cores, log_scale=source.log_scale, leaves=source.leaves)
        return source.compress(max_rank, tol)
    circuit = to_circuit(source)
    if own := stored_cores(circuit):
        train = TensorTrain(own, log_scale=circuit.log_scale)
        return train if is_exact else train.compress(max_rank, tol)
    if is_exact and None in circuit.num_states.values():
        coefficients, leaves = split_features(circuit)
        train = to_tensor_train(coefficients)
        return TensorTrain(train.cores, log_scale=train.log_scale, leaves=leaves)
    check_single(circuit, "tensor train" if is_exact else "truncated tensor train")
    wide = double(circuit.dtype)
    limits = linalg.Truncation(max_rank, tol, wide if is_exact else circuit.dtype, 0)
    line = Line(circuit)
    bits = line.rank_bits()
    if _is_worth_making(line, bits, is_exact):
        train = TensorTrain(line.cores("This train"), log_scale=line.wiring.log_scale)
        return train if is_exact else train.compress(max_rank, tol)
    nodes = Tree(circuit).nodes

    @functools.cache
    def check_generic_size() -> None:
        size = line.num_entries([*map(min, bits, linalg.min_cuts(nodes, len(line.own)))])
        what, remedy = "This train, at the ranks it may need,", "Pass `max_rank` to truncate it."
        check_size(what, [size], 2 * wide.itemsize, remedy)

    def check_rank(rank: int) -> None:
        if max_rank is None and rank > _MAX_TRIAL_RANK:
            check_generic_size()

    cores, log_norm, error = linalg.interleave(nodes, limits, check_rank)
    return swept_train(cores, circuit.log_scale + log_norm, circuit.dtype, error)


def stored_cores(circuit: Circuit) -> list[Tensor] | None:
    """Return differentiable views of a circuit's weights, if they are the cores of its train."""
    if circuit.operands or circuit.num_outputs > 1:
        return None
    sites, store = chain_sites(circuit.expression) or [], circuit.store
    is_plain = not any([site.table or site.weight_axes != "lkr" for site in sites])
    if not is_plain or [site.variable for site in sites] != list(circuit.expression.num_states):
        return None
    weights = store.weights.abs() if store.reads_abs else store.weights
    # One view for each site of the flat tensor itself would make the backward pass quadratic.
    parts = weights.split([math.prod(block.shape) * (block.flat == 0) for block in store.blocks])

    @functools.cache
    def cores(op: Weight, shape: tuple[int, ...]) -> tuple[Tensor, ...]:
        stack = parts[op.group].view(store.blocks[op.group].shape)
        stack = (stack.mT if op.transposed else stack)[:, op.start : op.stop]
        return stack.reshape(-1, *shape).unbind()

    return [cores(site.weight.op, site.shape)[site.weight.index] for site in sites]


def _is_worth_making(line: Line, bits: list[float], is_exact: bool) -> bool:
    """Return whether to make the train with a bond for each label that crosses a cut."""
    rank, size = round(2 ** min(max(bits), 64)), line.num_entries(bits)
    if rank <= max(line.wiring.sizes):
        return True
    if not is_exact:
        return rank <= _MAX_SWEPT_RANK
    # No rank need exceed the number of joint states on either side of its cut.
    left = [0.0, *itertools.accumulate(map(math.log2, line.wiring.shape))]
    needed = line.num_entries(
        [min(own, k, left[-1] - k) for own, k in zip(bits, left, strict=True)]
    )
    is_lattice = not line.wiring.regions and size <= _LARGE_TRAIN  # whose cuts are minimal
    return size <= _SMALL_TRAIN or (size <= 4 * needed and (rank <= _MAX_SWEPT_RANK or is_lattice))


@collector_paused()
def to_purified_train(source: Source) -> PurifiedTrain:
    """Return the purified train whose `dense()` is the summed squares of a source, exactly.

    Each hidden leg, and the outputs, join the hidden axis of a site near them.
    """
    check_discrete(circuit := to_circuit(source), "purified train")
    line = Line(circuit)
    pairs = zip(line.cores("This purified train"), line.wiring.shape, strict=True)
    cores = [core.unflatten(1, (states, -1)) for core, states in pairs]
    return PurifiedTrain(cores, log_scale=line.wiring.log_scale)
