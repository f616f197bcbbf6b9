"""A chain's squared norm under each row's weights on the states, and its derivatives."""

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


class GramWalker:
    """The memory for one thread's walks from the start of a chain, or from its end."""

    def __init__(self, chain: PackedChain, from_end: bool, keeps_all: bool) -> None:
        self._chain = chain = chain.mirror if from_end else chain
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
        """Fill the record, and return the mantissa and exponent of the last matrix's trace."""
        arguments = self._chain.matrices, self._chain.sites, weights, self._rank
        return gram.walk_gram(*arguments, self.record, *self._scratch)


def over_rows(chain: PackedChain, num_rows: int, task: Callable[[range], None]) -> None:
    """Run a task on each thread's share of some rows, each of which walks a Gram matrix."""
    workers = min(num_rows, threads.num_workers(num_rows * chain.gram_work))
    threads.run(task, [range(num_rows)[part] for part in split_evenly(num_rows, workers)], workers)


def masses(chain: PackedChain, weights: Array) -> UnitScaled:
    """Return the weighted sum of |output|^2 for each row of (row, slot) weights, as (row, 1)."""
    results = np.empty((len(weights), 2))

    def solve(rows: range) -> None:
        walker = GramWalker(chain, from_end=False, keeps_all=False)
        for row in rows:
            results[row] = walker.walk(weights[row])

    over_rows(chain, len(weights), solve)
    return UnitScaled.of(*torch.from_numpy(results).split(1, dim=1))


def differentiate_masses(
    chain: PackedChain, weights: Array, adjoint: UnitScaled, gradient: Tensor, wants_slopes: bool
) -> Array:
    """Add to `gradient`, which is like the cores; return that of the weights, if it is wanted."""
    slopes = np.zeros((len(weights), weights.shape[1] * wants_slopes))
    _differentiate(chain, weights, adjoint, reals(gradient), slopes, is_logarithmic=False)
    return slopes


def state_shares(chain: PackedChain, weights: Array, inverse_mass: UnitScaled) -> Array:
    """Return the share of each row's mass that has each state, as (row, slot)."""
    shares, no_gradient = np.zeros_like(weights), np.empty(0, chain.dtype)
    _differentiate(chain, weights, inverse_mass, no_gradient, shares, is_logarithmic=True)
    return shares


def _differentiate(
    chain: PackedChain,
    weights: Array,
    adjoint: UnitScaled,
    gradient: Array,
    slopes: Array,
    is_logarithmic: bool,
) -> None:
    seeds = list(
        zip(adjoint.mantissa.real[:, 0].tolist(), adjoint.exponent[:, 0].tolist(), strict=True)
    )
    chain.mirror  # noqa: B018  # made once, before any thread asks
    own_gradients: dict[int, Array] = {}

    def solve(rows: range) -> None:
        # A single row shares its two walks, and then its sites, among the threads instead.
        workers = threads.num_workers(2 * chain.gram_work) if len(weights) == 1 else 1
        walkers = [GramWalker(chain, from_end, keeps_all=True) for from_end in (False, True)]
        target = own_gradients[rows.start] = np.zeros_like(gradient) if rows.start else gradient
        parts = [(p, chain.floats(3, chain.room)) for p in split_evenly(len(chain.sites), workers)]
        for row in rows:
            if seeds[row][1] > -math.inf:
                solve_row(row, walkers, parts, target)

    def solve_row(
        row: int, walkers: list[GramWalker], parts: list[tuple[slice, Array]], target: Array
    ) -> None:
        (trace, exponent), _ = threads.run(lambda w: w.walk(weights[row]), walkers, len(parts))
        seed = (seeds[row][0], int(seeds[row][1]))

        def solve_sites(part: tuple[slice, Array]) -> None:
            gram.differentiate_gram(
                *(chain.matrices, chain.sites, chain.parts, weights[row]),
                *(walkers[0].record, walkers[1].record, exponent // 2, seed),
                *(part[0].start, part[0].stop, part[1], target, slopes[row], is_logarithmic),
            )

        if trace:
            threads.run(solve_sites, parts, len(parts))

    over_rows(chain, len(weights), solve)
    for start in sorted(own_gradients)[1:]:  # in a fixed order, so that rounding repeats
        gradient += own_gradients[start]
