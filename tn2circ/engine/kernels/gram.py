"""The Gram matrix of a chain, summed over weighted states, and what two such walks give.

A Gram matrix is held as D G D, with D a diagonal of powers of two and G of
diagonal near 1. By Cauchy-Schwarz, whatever underflows in G is then negligible.

A record of a walk is (places, grams, scales): for each bond, `places` says
where its G starts in `grams`, and the exponents of its D in `scales`.
"""

import math

import numpy as np

from tn2circ.engine.kernels.blocks import (
    DEPTH,
    OFFSET,
    PITCH,
    SLOT,
    STATES,
    WIDTH,
    Array,
    Pointer,
    add_unpacked,
    dot,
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
    largest,
    load,
    maximum,
    minimum,
    powers,
    shift_right,
    store,
)

Record = tuple[Array, Array, Array]


@helper
def scale_matrix(
    out: Pointer,
    matrix: Pointer,
    depth: int,
    pitch: int,
    rows: Pointer,
    columns: Pointer,
    shift: int,
) -> None:
    """Set out[i, j] = matrix[i, j] * 2**(rows[i] + columns[j] + shift)."""
    for j in range(0, pitch, lanes(out)):
        own = load(columns, j) + shift
        for i in range(depth):
            store(out, i * pitch + j, ldexp(load(matrix, i * pitch + j), own + rows[i]))


@helper
def split_weight(weight: float) -> tuple[float, int]:
    """Return a factor near 1 and n, such that a positive weight is factor * 4**n."""
    if weight == 1:
        return 1.0, 0
    mantissa, exponent = math.frexp(weight)
    return mantissa * (1 + (exponent & 1)), exponent >> 1


@helper
def _multiply(values: Pointer, size: int, factor: float) -> None:
    if factor != 1:
        for k in range(0, size, lanes(values)):
            store(values, k, load(values, k) * factor)


@helper
def _column_exponents(matrix: Pointer, depth: int, pitch: int, rows: Pointer, j: int) -> Pointer:
    """Return the largest exponent in a vector of columns, once row i is scaled by 2**rows[i]."""
    top = filled(rows, ZERO_EXPONENT)
    for i in range(depth):
        top = maximum(top, exponents(load(matrix, i * pitch + j)) + rows[i])
    return top


@kernel
def walk_gram(
    packed: Array,
    sites: Array,
    weights: Array,
    rank: int,
    record: Record,
    scratch: Array,
    scratch_exponents: Array,
) -> tuple[float, int]:
    """Carry the identity on the first `rank` units to the end; return its trace as m * 2**n.

    Args:
        weights: of each state, at its site's SLOT.
        scratch: (3, room for all matrices of a site); `scratch_exponents` is as long as a row.
    """
    (places, grams, scales), room, one = record, scratch.shape[1], np.int64(1)
    scaled, half, factors = at(scratch, 0), at(scratch, room), at(scratch, 2 * room)
    inverse = at(scratch_exponents, 0)
    new, new_scales, width = at(grams, places[0, 0]), at(scales, places[0, 1]), sites[0, DEPTH]
    pitch = -(-width // lanes(half)) * lanes(half)
    for j in range(pitch):
        new_scales[j] = 0 if j < rank else ZERO_EXPONENT
        for i in range(width):
            new[i * pitch + j] = i == j < rank

    for number in range(len(sites)):
        site, old, old_scales, stride = at(sites, number * sites.shape[1]), new, new_scales, pitch
        states, depth, width, pitch = site[STATES], site[DEPTH], site[WIDTH], site[PITCH]
        core, own_weights = at(packed, site[OFFSET]), at(weights, site[SLOT])
        new, new_scales = at(grams, places[number + 1, 0]), at(scales, places[number + 1, 1])
        for j in range(0, pitch, lanes(half)):
            top = filled(inverse, ZERO_EXPONENT)
            for state in range(states):
                if own_weights[state]:
                    own = _column_exponents(
                        at(core, state * depth * pitch), depth, pitch, old_scales, j
                    )
                    top = maximum(top, own + split_weight(own_weights[state])[1])
            store(new_scales, j, top)
            # A column of zeros must not be scaled up, whatever its rows' exponents.
            store(inverse, j, minimum(top * -1, top * 2 - ZERO_EXPONENT))
        count = 0
        for state in range(states):
            if own_weights[state]:
                (factor, shift), start = split_weight(own_weights[state]), count * depth * pitch
                matrix = at(core, state * depth * pitch)
                scale_matrix(at(scaled, start), matrix, depth, pitch, old_scales, inverse, shift)
                matmul(at(half, start), old, depth, stride, one, at(scaled, start), depth, pitch)
                _multiply(at(half, start), depth * pitch, factor)
                count += 1
        matmul(new, scaled, width, one, pitch, half, count * depth, pitch)

        for j in range(pitch):
            factors[j] = new[j * pitch + j] if j < width else 0
        for j in range(0, pitch, lanes(half)):
            own = exponents(load(factors, j))
            shift_by, bound = shift_right(own, 1), own * 2 - ZERO_EXPONENT  # the bound marks zeros
            store(factors, j, powers(minimum(shift_by * -1, bound)))
            moved = minimum(load(new_scales, j) + shift_by, bound)
            store(new_scales, j, maximum(moved, ZERO_EXPONENT))
        for j in range(0, pitch, lanes(half)):
            for i in range(width):
                store(new, i * pitch + j, load(new, i * pitch + j) * factors[i] * load(factors, j))

    trace, exponent = 0.0, ZERO_EXPONENT
    for j in range(width):
        exponent = max(exponent, new_scales[j])
    for j in range(width):
        trace += math.ldexp(np.float64(new[j * pitch + j]), 2 * (new_scales[j] - exponent))
    return trace, 2 * exponent


@kernel
def differentiate_gram(
    packed: Array,
    sites: Array,
    parts: int,
    weights: Array,
    left: Record,
    right: Record,
    norm_exponent: int,
    seed: tuple[float, int],
    first: int,
    last: int,
    scratch: Array,
    gradient: Array,
    slopes: Array,
    is_logarithmic: bool,
) -> None:
    """Differentiate the trace, times `seed[0] * 2**seed[1]`, at some sites.

    Args:
        left, right: the records of a walk from each end.
        norm_exponent: about half the trace's exponent.
        gradient: added to, by the cores; or empty.
        slopes: set, by the weights or with `is_logarithmic` by their logarithms; or empty.
    """
    room, one = scratch.shape[1], np.int64(1)
    scaled, half, whole = at(scratch, 0), at(scratch, room), at(scratch, 2 * room)
    for number in range(first, last):
        site, mirror = at(sites, number * sites.shape[1]), len(sites) - 1 - number
        depth, width, pitch, slot = site[DEPTH], site[WIDTH], site[PITCH], site[SLOT]
        stride, size = -(-depth // lanes(half)) * lanes(half), depth * pitch
        rows, columns = at(left[2], left[0][number, 1]), at(right[2], right[0][mirror, 1])
        allowed = np.count_nonzero(weights[slot : slot + site[STATES]])
        for state in range(site[STATES]):
            weight, matrix = weights[slot + state], at(packed, site[OFFSET] + state * size)
            if is_logarithmic and (not weight or allowed == 1):
                slopes[slot + state] = weight > 0
                continue
            if weight:
                factor, shift = split_weight(weight)
                shift -= norm_exponent
            elif len(slopes):  # its matrix may be of any size, next to those that count
                top = filled(rows, ZERO_EXPONENT)
                for j in range(0, pitch, lanes(half)):
                    own = _column_exponents(matrix, depth, pitch, rows, j)
                    top = maximum(top, own + load(columns, j))
                factor, shift = 0.0, -max(largest(top), ZERO_EXPONENT // 2)
            else:
                continue
            scale_matrix(scaled, matrix, depth, pitch, rows, columns, shift)
            matmul(half, at(left[1], left[0][number, 0]), depth, stride, one, scaled, depth, pitch)
            matmul(whole, half, depth, pitch, one, at(right[1], right[0][mirror, 0]), width, pitch)
            if len(slopes):
                slope = dot(whole, scaled, size) * seed[0] * (factor if is_logarithmic else 1)
                exponent = norm_exponent if is_logarithmic else -shift
                slopes[slot + state] = math.ldexp(slope, seed[1] + 2 * exponent)
            if len(gradient) and weight:
                _multiply(whole, size, 2 * seed[0] * factor)
                scale_matrix(
                    whole, whole, depth, pitch, rows, columns, shift + 2 * norm_exponent + seed[1]
                )
                add_unpacked(at(gradient, 0), whole, site, state, parts)
