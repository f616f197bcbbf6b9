"""Samples from a chain of isometries, and from any chain whose Gram matrices are known."""

import math

import numpy as np

from tn2circ.engine.kernels.blocks import (
    COLUMN,
    DEPTH,
    OFFSET,
    PITCH,
    SLOT,
    STATES,
    TILE,
    WIDTH,
    Array,
    chosen_rows,
    dot,
    matmul,
    multiply_rows,
    rescale,
)
from tn2circ.engine.kernels.gram import Record, scale_matrix, split_weight
from tn2circ.engine.kernels.vectors import (
    ZERO_EXPONENT,
    at,
    helper,
    kernel,
    lanes,
    load,
    store,
)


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
                        row, branch = pending[position + k], at(out, k * pitch)
                        probability = dot(branch, branch, pitch)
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


@kernel
def draw_weighted(
    packed: Array,
    sites: Array,
    first: int,
    weights: Array,
    right: Record,
    seed: np.uint64,
    numbers: Array,
    vectors: Array,
    scratch: Array,
    inverse: Array,
    samples: Array,
) -> None:
    """Draw the sites from `first` on, for the rows `numbers` of `samples`.

    Args:
        weights: of each state, at its site's SLOT.
        right: the record of a walk from the end, under these weights.
        vectors: for each row, its vector so far times the D of that bond. In this gauge a
            unit that underflows has a negligible probability of ever mattering.
        scratch: (2, room for all matrices of a site, or for a tile of rows for each state).
    """
    (places, grams, scales), (num_rows, stride), one = right, vectors.shape, np.int64(1)
    scaled, out = at(scratch, 0), at(scratch, scratch.shape[1])
    allowed = np.empty(sites[:, STATES].max(), np.int64)
    masses, factors = np.empty((TILE, len(allowed))), np.empty(len(allowed))
    for number in range(first, len(sites)):
        site, bond = at(sites, number * sites.shape[1]), len(sites) - 1 - number
        depth, width, pitch, column = site[DEPTH], site[WIDTH], site[PITCH], site[COLUMN]
        gram, columns = at(grams, places[bond, 0]), at(scales, places[bond, 1])
        for i in range(depth):
            own = scales[places[bond + 1, 1] + i]
            inverse[i] = own if own == ZERO_EXPONENT else -own
        count, size, branches = 0, depth * pitch, at(out, TILE * pitch)
        for state in range(site[STATES]):
            if weights[site[SLOT] + state]:
                factor, shift = split_weight(weights[site[SLOT] + state])
                factors[count], allowed[count] = factor, state
                matrix = at(packed, site[OFFSET] + state * size)
                scale_matrix(
                    at(scaled, count * size), matrix, depth, pitch, at(inverse, 0), columns, shift
                )
                count += 1
        for start in range(0, num_rows, TILE):
            rows, tile_rows = at(vectors, start * stride), min(TILE, num_rows - start)
            for k in range(count):
                branch = at(branches, k * TILE * pitch)
                matmul(branch, rows, tile_rows, stride, one, at(scaled, k * size), depth, pitch)
                if count > 1:
                    matmul(out, branch, tile_rows, pitch, one, gram, width, pitch)
                    for row in range(tile_rows):
                        mass = dot(at(out, row * pitch), at(branch, row * pitch), pitch)
                        masses[row, k] = abs(mass) * factors[k]  # it is negative only by rounding
            for row in range(tile_rows):
                k = 0
                if count > 1:
                    whole = 0.0
                    for j in range(count):
                        whole = masses[row, j] = whole + masses[row, j]
                    threshold = whole * _uniform(seed, numbers[start + row] * len(sites) + number)
                    for j in range(count - 1):
                        k += masses[row, j] <= threshold
                rescale(at(rows, row * stride), at(branches, (k * TILE + row) * pitch), pitch)
                if column >= 0:
                    samples[numbers[start + row], column] = allowed[k]
