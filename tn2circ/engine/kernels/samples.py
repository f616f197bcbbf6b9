"""Samples of a squared chain, with or without evidence."""

import numpy as np
import torch
from torch import Tensor

from tn2circ.engine.kernels import draw, threads
from tn2circ.engine.kernels.amplitudes import real_values
from tn2circ.engine.kernels.blocks import STATES, TILE, Array
from tn2circ.engine.kernels.gram import Record
from tn2circ.engine.kernels.norms import GramWalker, over_rows, unweighted_walks
from tn2circ.engine.kernels.packed import PackedChain
from tn2circ.engine.kernels.vectors import ZERO_EXPONENT
from tn2circ.limits import split_evenly
from tn2circ.scaled import UnitScaled
from tn2circ.scaled.per_unit import finite

_BLOCK = 256  # rows that walk together


def draw_isometric(chain: PackedChain, samples: Tensor, seed: int) -> None:
    """Fill the rows of `samples`, taking the cores as isometries from their left bond."""
    out = samples.numpy()

    def draw_rows(rows: slice) -> None:
        vectors, scratch = chain.floats(_BLOCK, chain.stride), chain.floats(TILE, chain.stride)
        arguments = chain.matrices, chain.sites, np.uint64(seed), rows.start
        draw.draw(*arguments, vectors, scratch, out[rows])

    workers = threads.num_workers(len(out) * len(chain.matrices))
    threads.run(draw_rows, split_evenly(len(out), workers), workers)


def draw_weighted(
    chain: PackedChain, weights: Array, numbers: Array, samples: Tensor, seed: int
) -> bool:
    """Fill the rows `numbers[k]` of `samples` under `weights[k]`, with a Gram walk for each k.

    Returns whether all had a positive mass.
    """
    out, starts, masses = samples.numpy(), np.ones((numbers.shape[1], 1)), np.zeros(len(weights))
    chain.mirror  # noqa: B018  # made once, before any thread asks

    def draw_rows(rows: range) -> None:
        walker = GramWalker(chain, from_end=True, keeps_all=True)
        for row in rows:
            masses[row], _ = walker.walk(weights[row])
            if masses[row] > 0:
                arguments = 0, weights[row], walker.record, seed, numbers[row], starts, out
                _draw(chain, *arguments, is_parallel=len(weights) == 1)

    over_rows(chain, len(weights), draw_rows)
    return bool((masses > 0).all())


def draw_after(
    chain: PackedChain, x: Tensor, cuts: Array, numbers: Array, samples: Tensor, seed: int
) -> bool:
    """Fill the rows `numbers[k]` of `samples`, given the first `cuts[k]` sites of `x[k]`.

    All rows share one Gram walk, and so each costs only a vector's. Returns whether all
    had a positive mass.
    """
    weights = np.ones(chain.num_slots)
    places, grams, scales = record = unweighted_walks(chain)[1].record
    for cut in np.unique(cuts).tolist():
        rows, (gram_at, scales_at) = np.flatnonzero(cuts == cut), places[-1 - cut]
        known = UnitScaled.of(torch.from_numpy(np.ones((len(rows), 1))))
        known = real_values(chain, x[torch.from_numpy(rows)], cut) if cut else known
        width = known.shape[1]
        own = scales[scales_at:][:width]
        exponent = known.exponent + torch.from_numpy(np.where(own == ZERO_EXPONENT, -np.inf, own))
        starts = UnitScaled(known.mantissa, exponent).relative_to(
            finite(exponent.amax(1, keepdim=True))
        )
        gram = grams[gram_at:][: width * chain.pad(width)].reshape(width, -1)[:, :width]
        if not ((starts @ torch.from_numpy(gram).double() * starts).sum(1) > 0).all():
            return False
        arguments = (
            numbers[rows].ravel(),
            starts.numpy().repeat(numbers.shape[1], 0),
            samples.numpy(),
        )
        _draw(chain, cut, weights, record, seed, *arguments, is_parallel=True)
    return True


def _draw(
    chain: PackedChain,
    first: int,
    weights: Array,
    record: Record,
    seed: int,
    numbers: Array,
    starts: Array,
    out: Array,
    is_parallel: bool,
) -> None:
    room = max(chain.room, (int(chain.sites[:, STATES].max()) + 1) * TILE * chain.stride)

    def draw_block(rows: slice) -> None:
        vectors = chain.floats(len(numbers[rows]), chain.stride)
        vectors[:], vectors[:, : starts.shape[1]] = 0, starts[rows]
        draw.draw_weighted(
            *(chain.matrices, chain.sites, first, weights, record, np.uint64(seed)),
            *(np.ascontiguousarray(numbers[rows]), vectors, chain.floats(2, room)),
            *(chain.integers(chain.stride), out),
        )

    workers = threads.num_workers(len(numbers) * len(chain.matrices)) if is_parallel else 1
    num_blocks = min(len(numbers), -(-len(numbers) // (_BLOCK * workers)) * workers)
    threads.run(draw_block, split_evenly(len(numbers), num_blocks), workers)
