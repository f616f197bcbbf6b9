"""Samples of a squared chain, with or without evidence."""

import numpy as np
import torch
from torch import Tensor

from tn2circ.engine.kernels import draw, threads
from tn2circ.engine.kernels.amplitudes import real_values
from tn2circ.engine.kernels.blocks import STATES, TILE, Array
from tn2circ.engine.kernels.gram import Record
from tn2circ.engine.kernels.norms import GramWalker, over_rows
from tn2circ.engine.kernels.packed import PackedChain
from tn2circ.limits import split_evenly
from tn2circ.scaled import UnitScaled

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
) -> None:
    """Fill the rows `numbers[k]` of `samples` under `weights[k]`, with a Gram walk for each k."""
    out, one = samples.numpy(), np.ones((1, 1))
    chain.mirror  # noqa: B018  # made once, before any thread asks

    def draw_rows(rows: range) -> None:
        walker = GramWalker(chain, from_end=True, keeps_all=True)
        for row in rows:
            walker.walk(weights[row])
            starts = np.broadcast_to(one, (numbers.shape[1], 1))
            arguments = 0, weights[row], walker.record, seed, numbers[row], starts, out
            _draw(chain, *arguments, is_parallel=len(weights) == 1)

    over_rows(chain, len(weights), draw_rows)


def draw_after(
    chain: PackedChain, x: Tensor, cuts: Array, numbers: Array, samples: Tensor, seed: int
) -> None:
    """Fill the rows `numbers[k]` of `samples`, given the first `cuts[k]` sites of `x[k]`.

    All rows share one Gram walk, and so each costs only a vector's.
    """
    weights = np.ones(chain.sites[:, STATES].sum())
    if "record" not in chain.memo:
        walker = GramWalker(chain, from_end=True, keeps_all=True)
        walker.walk(weights)
        chain.memo["record"] = walker.record
    places, _, scales = record = chain.memo["record"]
    for cut in np.unique(cuts).tolist():
        rows = np.flatnonzero(cuts == cut)
        starts = np.ones((len(rows), 1))
        if cut:
            known = real_values(chain, x[torch.from_numpy(rows)], cut)
            own = torch.from_numpy(scales[places[-1 - cut, 1] :][: known.shape[1]])
            known = UnitScaled(known.mantissa, known.exponent + own)
            starts = known.relative_to(known.exponent.amax(1, keepdim=True)).numpy()
        starts = starts.repeat(numbers.shape[1], 0)
        _draw(
            chain, cut, weights, record, seed, numbers[rows].ravel(), starts, samples.numpy(), True
        )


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
