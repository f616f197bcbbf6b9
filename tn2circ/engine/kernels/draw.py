"""Samples from a chain of isometries."""

import math

import numpy as np

from tn2circ.engine.kernels.blocks import (
    COLUMN,
    DEPTH,
    OFFSET,
    PITCH,
    STATES,
    TILE,
    Array,
    chosen_rows,
    multiply_rows,
)
from tn2circ.engine.kernels.vectors import at, filled, helper, kernel, lanes, load, store, total


@helper
def _uniform(seed: np.uint64, counter: int) -> float:
    """Return draw `counter` of SplitMix64, so that threads and chunks need no streams."""
    z = seed + np.uint64(counter) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64((z ^ (z >> np.uint64(31))) >> np.uint64(11)) * 2.0**-53


@kernel
def draw(
    packed: Array,
    sites: Array,
    seed: np.uint64,
    first_row: int,
    vectors: Array,
    scratch: Array,
    samples: Array,
) -> None:
    """Fill `samples`, which are the rows of a batch from `first_row` on, a block at a time."""
    block, stride = vectors.shape
    waiting, remaining = np.empty(block, np.int32), np.empty(block, np.float64)
    pending, mass, out = at(waiting, 0), at(remaining, 0), at(scratch, 0)
    for start in range(0, len(samples), block):
        num_rows = min(block, len(samples) - start)
        for row in range(num_rows):
            vectors[row, 0], vectors[row, 1] = 1, 0
        for number in range(len(sites)):
            site = at(sites, number * sites.shape[1])
            depth, pitch, column = site[DEPTH], site[PITCH], site[COLUMN]
            for row in range(num_rows):
                counter = (first_row + start + row) * len(sites) + number
                pending[row], mass[row] = row, _uniform(seed, counter)
            # The states' probabilities sum to 1, so a row stops at the one that it draws.
            count, state = num_rows, 0
            while count:
                matrix, kept = at(packed, site[OFFSET] + state * depth * pitch), 0
                for position in range(0, count, TILE):
                    rows = chosen_rows(at(vectors, 0), stride, pending, position, count)
                    multiply_rows(out, rows, np.int64(1), matrix, depth, pitch)
                    for k in range(min(TILE, count - position)):
                        row, branch, squares = (
                            pending[position + k],
                            at(out, k * pitch),
                            filled(out, 0),
                        )
                        for j in range(0, pitch, lanes(out)):
                            squares = squares + load(branch, j) * load(branch, j)
                        probability = total(squares)
                        if mass[row] >= probability:
                            mass[row] -= probability
                            pending[kept], kept = row, kept + 1
                            continue
                        factor = 1 / math.sqrt(probability)
                        for j in range(0, pitch, lanes(out)):
                            store(at(vectors, row * stride), j, load(branch, j) * factor)
                        if column >= 0:
                            at(samples, (start + row) * samples.shape[1])[column] = state
                count, state = kept, state + 1
                if state == site[STATES]:  # rounding left some rows over: give them the median
                    state = 0
                    for position in range(count):
                        mass[pending[position]] = 0.5
