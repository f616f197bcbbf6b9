"""A chain's squared norm under each row's weights on the states, and its derivatives."""

import functools
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from tn2circ.engine.kernels import gram, threads
from tn2circ.engine.kernels.blocks import DEPTH, TILE, WIDTH, Array
from tn2circ.engine.kernels.packed import PackedChain, reals
from tn2circ.limits import split_evenly
from tn2circ.scaled import UnitScaled

_MAX_CANCELLATION = 3  # bits by which one unit's part of the squared norm may exceed the whole


class GramWalker:
    """The memory for one thread's walks from the start of a chain, or from its end."""

    def __init__(self, chain: PackedChain, from_end: bool, keeps_all: bool) -> None:
        chain = chain.mirror if from_end else chain
        self._matrices, self._sites = chain.matrices, chain.sites  # the chain may keep this walker
        # A walk from the end sums over all outputs; one from the start begins with the number 1.
        self._rank = chain.sites[0, DEPTH] if from_end else 1
        widths = np.append(chain.sites[0, DEPTH], chain.sites[:, WIDTH])
        sizes = np.stack([(widths + TILE) * chain.pad(widths), chain.pad(widths)], axis=1)
        if keeps_all:
            places = sizes.cumsum(0) - sizes
        else:
            places = np.arange(len(sizes))[:, None] % 2 * sizes.max(0)
        num_floats, num_integers = (places + sizes).max(0)
        self.record = places, chain.floats(num_floats), chain.integers(num_integers)
        self._scratch = chain.floats(3, chain.room), chain.integers(1, chain.stride)

    def walk(self, weights: Array) -> tuple[float, int]:
        """Fill the record, and return the last matrix's `trace` as a mantissa and exponent."""
        arguments = self._matrices, self._sites, weights, self._rank
        self.trace = gram.walk_gram(*arguments, self.record, *self._scratch)
        return self.trace


def unweighted_walks(chain: PackedChain) -> list[GramWalker]:
    """Return the walks from the start and from the end that sum over all states. They are kept."""
    if "walks" not in chain.memo:
        walkers = [GramWalker(chain, from_end, keeps_all=True) for from_end in (False, True)]
        ones = np.ones(chain.num_slots)
        threads.run(lambda w: w.walk(ones), walkers, threads.num_workers(2 * chain.gram_work))
        chain.memo["walks"] = walkers
    return chain.memo["walks"]


def precise_enough(chain: PackedChain) -> PackedChain:
    """Return the chain, or its twin in double precision if its gauge makes Gram matrices cancel.

    They lose the fourth power of a gauge's condition number, and an amplitude only the second.
    """
    is_precise = chain.dtype == np.float64 or cancellation(chain) < _MAX_CANCELLATION
    return chain if is_precise else chain.double


def cancellation(chain: PackedChain) -> float:
    """Return by how many bits one unit's part of the squared norm exceeds the whole, at most."""
    if "cancellation" not in chain.memo:
        left, right = unweighted_walks(chain)
        (places, _, scales), (mirror_places, _, mirror_scales) = left.record, right.record
        counts = np.diff(places[:, 1], append=len(scales))
        partners = np.arange(len(scales)) + (mirror_places[::-1, 1] - places[:, 1]).repeat(counts)
        mantissa, exponent = left.trace
        excess = 2 * int((scales + mirror_scales[partners]).max()) - exponent
        chain.memo["cancellation"] = excess - math.log2(mantissa) if mantissa > 0 else math.inf
    return chain.memo["cancellation"]


def over_rows(chain: PackedChain, num_rows: int, task: Callable[[range], None]) -> None:
    """Run a task on each thread's share of some rows, each of which walks a Gram matrix."""
    workers = min(num_rows, threads.num_workers(num_rows * chain.gram_work))
    threads.run(task, [range(num_rows)[part] for part in split_evenly(num_rows, workers)], workers)


def masses(chain: PackedChain, weights: Array | None) -> UnitScaled:
    """Return the sum of |output|^2 under each row of (row, slot) weights, or none, as (row, 1)."""
    if weights is None:
        return UnitScaled.of(
            *torch.from_numpy(np.array([unweighted_walks(chain)[0].trace])).split(1, dim=1)
        )
    results = np.empty((len(weights), 2))

    def solve(rows: range) -> None:
        walker = GramWalker(chain, from_end=False, keeps_all=False)
        for row in rows:
            results[row] = walker.walk(weights[row])

    over_rows(chain, len(weights), solve)
    return UnitScaled.of(*torch.from_numpy(results).split(1, dim=1))


def differentiate_masses(
    chain: PackedChain,
    weights: Array | None,
    adjoint: UnitScaled,
    gradient: Tensor,
    wants_slopes: bool,
) -> Array:
    """Add to `gradient`, which is like the cores; return that of the weights, if it is wanted."""
    slopes = np.zeros((adjoint.shape[0], chain.num_slots * wants_slopes))
    _differentiate(chain, weights, adjoint, reals(gradient), slopes, is_logarithmic=False)
    return slopes


def state_shares(chain: PackedChain, weights: Array, inverse_mass: UnitScaled) -> Array:
    """Return the share of each row's mass that has each state, as (row, slot)."""
    shares, no_gradient = np.zeros_like(weights), np.empty(0, chain.dtype)
    _differentiate(chain, weights, inverse_mass, no_gradient, shares, is_logarithmic=True)
    return shares


def _differentiate(
    chain: PackedChain,
    weights: Array | None,
    adjoint: UnitScaled,
    gradient: Array,
    slopes: Array,
    is_logarithmic: bool,
) -> None:
    mantissas, exponents = adjoint.mantissa.real[:, 0].tolist(), adjoint.exponent[:, 0].tolist()
    own_gradients: dict[int, Array] = {}

    def own_gradient(first_row: int) -> Array:
        if first_row or gradient.dtype != chain.dtype:
            return own_gradients.setdefault(first_row, np.zeros(gradient.shape, chain.dtype))
        return gradient

    def solve(row: int, own: Array, walkers: list[GramWalker], target: Array, sites: slice) -> None:
        if walkers[0].trace[0]:
            seed, scratch = (mantissas[row], int(exponents[row])), chain.floats(3, chain.room)
            gram.differentiate_gram(
                *(chain.matrices, chain.sites, chain.parts, own, walkers[0].record),
                *(walkers[1].record, walkers[0].trace[1] // 2, seed, sites.start, sites.stop),
                *(scratch, target, slopes[row], is_logarithmic),
            )

    def solve_rows(weights: Array, rows: range) -> None:
        walkers = [GramWalker(chain, from_end, keeps_all=True) for from_end in (False, True)]
        target = own_gradient(rows.start)
        for row in rows:
            if exponents[row] > -math.inf:
                for walker in walkers:
                    walker.walk(weights[row])
                solve(row, weights[row], walkers, target, slice(0, len(chain.sites)))

    if weights is not None:
        chain.mirror  # noqa: B018  # made once, before any thread asks
        over_rows(chain, len(weights), functools.partial(solve_rows, weights))
    elif exponents[0] > -math.inf:
        ones = np.ones(chain.num_slots)
        task = functools.partial(solve, 0, ones, unweighted_walks(chain), own_gradient(0))
        chain.over_sites(task, chain.gram_work)
    for first_row in sorted(own_gradients):  # in a fixed order, so that rounding repeats
        gradient += own_gradients[first_row]
