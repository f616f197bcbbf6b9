"""The Gram matrix of a chain, summed over all states, and the gradient that two such walks give.

A Gram matrix is held as D G D, with D a diagonal of powers of two and G of
diagonal near 1. By Cauchy-Schwarz, whatever underflows in G is then negligible.
"""

import numpy as np

from tn2circ.engine.kernels.blocks import (
    DEPTH,
    OFFSET,
    PITCH,
    STATES,
    WIDTH,
    Array,
    Pointer,
    add_unpacked,
    ldexp,
    matmul,
)
from tn2circ.engine.kernels.vectors import (
    ZERO_EXPONENT,
    at,
    exponents,
    filled,
    helper,
    kernel,
    lanes,
    load,
    maximum,
    minimum,
    shift_right,
    store,
)


@helper
def _scale(
    out: Pointer,
    matrix: Pointer,
    depth: int,
    pitch: int,
    rows: Pointer,
    columns: Pointer,
    shift: int,
) -> None:
    """Set out[i, j] = matrix[i, j] * 2**(rows[i] + columns[j] + shift)."""
    for i in range(depth):
        for j in range(0, pitch, lanes(out)):
            exponent = load(columns, j) + (rows[i] + shift)
            store(out, i * pitch + j, ldexp(load(matrix, i * pitch + j), exponent))


@kernel
def walk_gram(
    packed: Array,
    sites: Array,
    places: Array,
    grams: Array,
    scales: Array,
    scratch: Array,
    scratch_exponents: Array,
) -> None:
    """Carry a Gram matrix from the start of the chain to its end.

    Args:
        places: (site + 1, 2), where each G starts in `grams`, and its D's exponents in `scales`.
        scratch: (3, room for all matrices of a site); `scratch_exponents` is (2, widest pitch).
    """
    room, one = scratch.shape[1], np.int64(1)
    scaled, half, diagonal = at(scratch, 0), at(scratch, room), at(scratch, 2 * room)
    inverse, shifts = at(scratch_exponents, 0), at(scratch_exponents, scratch_exponents.shape[1])
    for number in range(len(sites)):
        site = at(sites, number * sites.shape[1])
        states, depth, width, pitch = site[STATES], site[DEPTH], site[WIDTH], site[PITCH]
        core, stride = at(packed, site[OFFSET]), -(-depth // lanes(half)) * lanes(half)
        old, new = at(grams, places[number, 0]), at(grams, places[number + 1, 0])
        old_scales, new_scales = at(scales, places[number, 1]), at(scales, places[number + 1, 1])
        for j in range(0, pitch, lanes(half)):
            top = filled(inverse, ZERO_EXPONENT)
            for state in range(states):
                for i in range(depth):
                    own = exponents(load(core, (state * depth + i) * pitch + j))
                    top = maximum(top, own + old_scales[i])
            store(new_scales, j, top)
            # A column of zeros must not be scaled up, whatever its rows' exponents.
            store(inverse, j, minimum(top * -1, top * 2 - ZERO_EXPONENT))
        for state in range(states):
            start = state * depth * pitch
            _scale(at(scaled, start), at(core, start), depth, pitch, old_scales, inverse, 0 * one)
            matmul(at(half, start), old, depth, stride, one, at(scaled, start), depth, pitch)
        matmul(new, scaled, width, one, pitch, half, states * depth, pitch)
        for j in range(pitch):
            diagonal[j] = new[j * pitch + j] if j < width else 0
        for j in range(0, pitch, lanes(half)):
            own = exponents(load(diagonal, j))
            shift, bound = shift_right(own, 1), own * 2 - ZERO_EXPONENT  # the bound marks zeros
            store(shifts, j, minimum(shift * -1, bound))
            store(
                new_scales, j, maximum(minimum(load(new_scales, j) + shift, bound), ZERO_EXPONENT)
            )
        _scale(new, new, width, pitch, shifts, shifts, 0 * one)


@kernel
def add_gram_gradients(
    packed: Array,
    sites: Array,
    parts: int,
    left: tuple[Array, Array, Array],
    right: tuple[Array, Array, Array],
    norm_exponent: int,
    seed: tuple[float, int],
    first: int,
    last: int,
    scratch: Array,
    gradient: Array,
) -> None:
    """Add the gradient of the squared norm, times `seed[0] * 2**seed[1]`, for some sites.

    `left` and `right` are the (places, grams, scales) of a walk from each end.
    """
    room, one = scratch.shape[1], np.int64(1)
    a, b = at(scratch, 0), at(scratch, room)
    for number in range(first, last):
        site, mirror = at(sites, number * sites.shape[1]), len(sites) - 1 - number
        depth, width, pitch = site[DEPTH], site[WIDTH], site[PITCH]
        stride = -(-depth // lanes(a)) * lanes(a)
        rows, columns = at(left[2], left[0][number, 1]), at(right[2], right[0][mirror, 1])
        for state in range(site[STATES]):
            matrix = at(packed, site[OFFSET] + state * depth * pitch)
            _scale(a, matrix, depth, pitch, rows, columns, -norm_exponent)
            matmul(b, at(left[1], left[0][number, 0]), depth, stride, one, a, depth, pitch)
            matmul(a, b, depth, pitch, one, at(right[1], right[0][mirror, 0]), width, pitch)
            for k in range(0, depth * pitch, lanes(a)):
                store(a, k, load(a, k) * (2 * seed[0]))
            _scale(a, a, depth, pitch, rows, columns, norm_exponent + seed[1])
            add_unpacked(at(gradient, 0), a, site, state, parts)
