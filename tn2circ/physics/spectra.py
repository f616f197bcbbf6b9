"""The squared Schmidt values of a pure state, and their gradient."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from tn2circ import linalg
from tn2circ.arrays import as_count, is_sequence
from tn2circ.convert.tensor_train import stored_cores
from tn2circ.convert.trees import Tree
from tn2circ.limits import collector_paused
from tn2circ.linalg.truncation import svd
from tn2circ.networks import TensorTrain
from tn2circ.physics.overlaps import project, train_of
from tn2circ.physics.states import State, ratio
from tn2circ.scaled import UnitScaled
from tn2circ.scaled.floats import double


@collector_paused()
def spectra(state: State, cuts: Sequence[int]) -> Tensor:
    """Return a row for each of some ascending cuts, in float64, descending and padded with 0."""
    state.check_pure(
        "The entanglement across a cut",
        "For the spectrum of some sites use `reduced_density_matrix`, or their `purity`.",
    )
    if any(map(is_sequence, cuts)):
        raise TypeError(
            "cut must be an integer, the number of sites on its left. For a set of sites, use "
            "`reduced_density_matrix`, or `-purity(state, sites, log=True)` for order 2."
        )
    chosen, count = [as_count(cut, "cut", minimum=0) for cut in cuts], len(state.sites())
    if chosen and chosen[-1] > count:
        raise ValueError(
            f"cut is {chosen[-1]}, but the state has {count} sites. "
            "Give the number of sites on the left of the cut."
        )
    if not (chosen and 0 < chosen[0] < count):
        return (1 + 0 * state.norm().log_abs()).repeat(len(chosen), 1)  # with a gradient of 0
    kept = state.pinned() if state.has_gradient else state
    squares = _SchmidtValues.apply(state, kept, chosen, *kept.circuit.storage.flats).square()
    return squares / squares.sum(1, keepdim=True)


class _SchmidtValues(torch.autograd.Function):
    """Schmidt value k is <u_k v_k|psi>, and to first order its vectors need not follow psi.

    So the gradient is that of one overlap, and is finite where values are equal or zero.
    """

    @staticmethod
    def forward(ctx: Any, state: State, kept: State, cuts: Sequence[int], *flats: Tensor) -> Tensor:
        ctx.state, ctx.cuts, ctx.train = kept, cuts, None
        ctx.save_for_backward(*flats)
        if len(cuts) == 1 and not stored_cores(state.circuit):  # its train may be far larger
            rows = [linalg.tree_spectrum(Tree(state.circuit).nodes, *cuts)]
        else:
            ctx.train = train_of(state)
            rows = linalg.train_spectra(ctx.train.cores, cuts)
        values = pad_sequence(rows, batch_first=True)
        if not values[:, 0].all():
            raise ValueError("This state is 0 everywhere, so it has no Schmidt values.")
        return values / torch.linalg.vector_norm(values, dim=1, keepdim=True)

    @staticmethod
    def backward(ctx: Any, adjoints: Tensor) -> tuple[Tensor | None, ...]:
        flats, state = ctx.saved_tensors, ctx.state
        with torch.no_grad():
            by_cut, norm = dict(zip(ctx.cuts, adjoints, strict=True)), state.norm()
            cores = _reweighted(ctx.train or train_of(state), by_cut)
        root = UnitScaled(norm.mantissa.sqrt(), norm.exponent / 2)
        with torch.enable_grad():
            value = ratio(project(state, cores), root).real
        # A second derivative must reach the engine's error, also by way of the adjoints.
        # `once_differentiable` would let `autograd.grad` skip this term in silence.
        wanted, one = [flat for flat in flats if flat.requires_grad], 1 + 0 * adjoints.sum()
        options = {"create_graph": torch.is_grad_enabled(), "materialize_grads": True}
        found = iter(torch.autograd.grad(value, wanted, one.expand_as(value), **options))
        return None, None, None, *(next(found) if flat.requires_grad else None for flat in flats)


def _reweighted(train: TensorTrain, values: dict[int, Tensor]) -> list[Tensor]:
    """Return the cores of the sum, over some cuts, of the train with other Schmidt values there.

    Each term is left isometries, its cut's matrix, and right isometries. So between the first
    cut and the last, a bond has the units of terms whose cut is to come, and then of the others.
    """
    cores = [core.to(double(core.dtype)) for core in train.canonicalize(-1).cores]
    first, last, bond = min(values), max(values), cores[0].new_ones(1, 1)
    for site in reversed(range(first, len(cores))):
        left = cores[site]
        matrix = (left @ bond).flatten(1)
        vectors, old = svd(matrix.mH)
        bond, right = matrix @ vectors, vectors.mH.unflatten(1, (left.shape[1], -1))
        rows = [right] if site > first else []
        if site <= last:
            new = values.get(site, old[:0])[: len(old)]
            factors = (pad(new, (0, len(old) - len(new))) / old).masked_fill(old == 0, 0)
            rows.insert(0, torch.tensordot(bond * factors, right, 1))
        cores[site] = torch.cat(rows)
        if site < last:
            to_come = pad(left, (0, 0, 0, 0, 0, len(cores[site]) - len(left)))
            cores[site] = torch.cat([to_come, cores[site]], 2)
    return cores
