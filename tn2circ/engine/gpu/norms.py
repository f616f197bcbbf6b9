"""A chain's squared norm and its gradient, from the Gram matrices on both sides of each site.

They are in double precision. By Cauchy-Schwarz, only their diagonals must stay clear of underflow.
"""

import torch
from torch import Tensor

from tn2circ.engine.gpu.cores import PaddedChain, Scaled, Watch, fused, rescale
from tn2circ.engine.gpu.spans import Spans, bonds
from tn2circ.limits import budget
from tn2circ.scaled import UnitScaled
from tn2circ.scaled.floats import ldexp
from tn2circ.scaled.per_unit import finite

SITES_PER_RESCALING = 16
_MAX_DEPTH = 3  # levels of tables, which are not rescaled
_MAX_TERMS = 2**11  # of a sum that one block of threads does in the time of a launch
# Transfer matrices pair in logarithmic depth, but a product of two costs rank**6.
_MAX_TRANSFER_RANK, _MIN_TRANSFER_SITES = 8, 2**11
_TRANSFER_BYTES = 40  # for each entry of one, with all its levels


class Environments:
    """The rescaled `cores`, and the Gram matrices on the `left` and on the `right` of each."""

    def __init__(self, chain: PaddedChain) -> None:
        cores, shifts = self.cores = chain.wide
        count, rank, _, _ = cores.shape
        # The two directions run side by side, the second on the mirrored chain.
        both = torch.cat([cores, cores.flip(0).permute(0, 3, 2, 1)])
        starts = torch.eye(rank, dtype=cores.dtype, device=cores.device).repeat(2, 1, 1)
        starts[0, 1:] = 0
        sizes = chain.cores.abs().amax(2).double().log2() - shifts[:, None, None]
        sizes = torch.cat([sizes, sizes.flip(0).mT])

        is_long = count >= _MIN_TRANSFER_SITES and rank <= _MAX_TRANSFER_RANK
        is_long &= _TRANSFER_BYTES * count * rank**4 <= budget()
        for solve in [_by_transfer_matrices, _by_walks] if is_long else [_by_walks]:
            grams = solve(both, starts, watch := Watch(cores.dtype))
            # The largest term of each next diagonal entry tells a true zero from a lost one.
            diagonals = grams.values.diagonal(0, 1, 2).abs().log2()
            watch.extremes += finite((diagonals[..., None] + 2 * sizes).amax(1)).aminmax()
            self.is_sound = watch.is_sound()
            if self.is_sound:
                break
        grams = grams.rescaled()
        self.left = Scaled(*(tensor[:count] for tensor in grams))
        self.right = Scaled(*(tensor[count:].flip(0) for tensor in grams))
        self.exponent = 2 * shifts.sum()
        trace = _step(self.left.values[-1:], cores[-1:]).diagonal(0, 1, 2).sum(1, keepdim=True)
        self.norm = UnitScaled.of(trace, self.left.exponents[-1] + self.exponent)


def environments(chain: PaddedChain) -> Environments | None:
    found = chain.memo(Environments, lambda: Environments(chain))
    return found if found.is_sound else None


def squared_norm(chain: PaddedChain) -> UnitScaled | None:
    """Return the sum of |output|^2 over all states, as (1, 1)."""
    return found.norm if (found := environments(chain)) else None


def norm_gradient(chain: PaddedChain, adjoint: UnitScaled) -> Tensor | None:
    """Return the gradient of the flat cores, given the adjoint of `squared_norm`."""
    if (found := environments(chain)) is None:
        return None
    (cores, shifts), left, right = found.cores, found.left, found.right
    half = left.values.bmm(cores.flatten(2)).view_as(cores).flatten(1, 2)
    whole = half.bmm(right.values) * (2 * adjoint.mantissa.real)
    exponents = left.exponents + right.exponents + found.exponent - shifts
    gradient = ldexp(whole, exponents[:, None, None] + adjoint.exponent).view_as(cores)
    return chain.unpad(gradient) if gradient.isfinite().all() else None


def depth_for(cores: Tensor, max_entries: int) -> int:
    """Return how often the cores can be paired, with so many entries in a row of one at most."""
    (count, rank, states, _), depth = cores.shape, 0
    while depth < _MAX_DEPTH and count % 4 == 0:
        count, states = count // 2, states**2
        if states * rank > max_entries or 4 * count * states * rank**2 * cores.itemsize > budget():
            break
        depth += 1
    return depth


def joined(cores: Tensor, depth: int) -> list[Tensor]:
    """Return the cores, and then those of spans of 2, 4 and so on, which have joint states."""
    levels, rank = [cores], cores.shape[1]
    for _ in range(depth):
        cores = cores[::2].flatten(1, 2).bmm(cores[1::2].flatten(2))
        levels.append(cores := cores.view(len(cores), rank, -1, rank))
    return levels


def _step(grams: Tensor, cores: Tensor) -> Tensor:
    half = grams.bmm(cores.flatten(2)).view_as(cores)
    return cores.flatten(1, 2).mT.bmm(half.flatten(1, 2))


def _by_walks(cores: Tensor, starts: Tensor, watch: Watch) -> Scaled:
    """Return the Gram matrix before each core, by a walk over spans and then into them."""
    _, rank, states, _ = cores.shape
    if (kernels := fused(cores)) and kernels.suits_grams(rank, states):
        levels, (trail, shifts) = [cores], kernels.walk_grams(cores.unflatten(0, (2, -1)), starts)
    else:
        levels = joined(cores, depth_for(cores, _MAX_TERMS))
        period = SITES_PER_RESCALING * len(levels[-1]) // len(cores)
        trail, shifts = _walk(levels[-1].unflatten(0, (2, -1)), starts, period)
    known = Scaled(trail.flatten(0, 1), shifts.cumsum(1).flatten())
    for level in reversed(levels[:-1]):
        known = known.interleave(Scaled(_step(known.values, level[::2]), known.exponents))
    return known


def _walk(cores: Tensor, grams: Tensor, period: int) -> Scaled:
    """Return each direction's matrix before each span, and the exponent just taken from it."""
    trail, shifts = [grams], cores.new_zeros(cores.shape[:2], dtype=torch.int32)
    for span, core in enumerate(cores.unbind(1)[:-1], 1):
        grams = _step(grams, core)
        if span % period == 0:
            grams, shifts[:, span] = rescale(grams, 2)
        trail.append(grams)
    return Scaled(torch.stack(trail, 1), shifts)


def _by_transfer_matrices(cores: Tensor, starts: Tensor, watch: Watch) -> Scaled:
    """Return the same, taking a Gram matrix as the one row of a chain of squared rank."""
    parts = []
    watch.add(cores)
    for own, start in zip(cores.chunk(2), starts.flatten(1), strict=True):
        matrices = torch.einsum("nlsr,nmsq->nlmrq", own, own).reshape(-1, 1, *[len(start)] * 2)
        states = own.new_zeros(len(own), 1, dtype=torch.long)
        levels = Spans(matrices).levels(states, watch)
        parts.append(bonds(levels, Scaled(start[None], states[0]), watch))
    grams, exponents = map(torch.cat, zip(*parts, strict=True))
    return Scaled(grams.view(-1, *starts.shape[1:]), exponents.flatten())
