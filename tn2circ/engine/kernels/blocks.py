"""What the chain kernels share: their data layout, matrix products and rescaling.

Kernels see real matrices only, with rows padded with zeros to whole vectors. A
complex entry a + ib is the block [[a, b], [-b, a]], so a complex chain is a
real one of twice the rank whose outputs are real and imaginary parts.
"""

from typing import Any

import numpy as np

from tn2circ.engine.kernels.vectors import (
    ZERO_EXPONENT,
    at,
    exponents,
    filled,
    float_bits,
    helper,
    inlined,
    integer_total,
    kernel,
    lanes,
    largest,
    load,
    magnitudes,
    maximum,
    minimum,
    powers,
    shift_right,
    store,
    tile,
    total,
    unsigned_minimum,
    unsigned_smallest,
)

Pointer = Any
Array = np.ndarray

# The columns of a table of sites. A site is STATES matrices of DEPTH rows, from OFFSET on,
# that use WIDTH of their PITCH entries. COLUMN is its variable, or -1. SOURCE is where its
# core starts among the unpacked ones, and SLOT where its states start among a row's weights.
OFFSET, STATES, DEPTH, WIDTH, PITCH, COLUMN, SOURCE, SLOT = range(8)
TILE = 4  # rows that share each load of a matrix
_GROWTH = 16  # bits by which a product of rescaled operands can exceed 1


@kernel
def pack(cores: Array, sites: Array, parts: int, is_mirrored: bool, packed: Array) -> None:
    """Lay out cores (left, state, right), of `parts` reals an entry; transposed if mirrored."""
    for site in range(len(sites)):
        states, pitch, size = sites[site, STATES], sites[site, PITCH], sites[site, DEPTH]
        rows, columns = size // parts, sites[site, WIDTH] // parts
        row_step, state_step, column_step = states * columns, columns, 1
        if is_mirrored:
            row_step, state_step, column_step = 1, rows, states * rows
        for state in range(states):
            for i in range(rows):
                source = at(
                    cores, sites[site, SOURCE] + parts * (i * row_step + state * state_step)
                )
                row = at(packed, sites[site, OFFSET] + (state * size + parts * i) * pitch)
                for k in range(parts):
                    store(row, (k + 1) * pitch - lanes(row), filled(row, 0))
                if parts == 1:
                    for j in range(columns):
                        row[j] = source[j * column_step]
                    continue
                for j in range(columns):
                    real, imaginary = source[2 * j * column_step], source[2 * j * column_step + 1]
                    imaginary = -imaginary if is_mirrored else imaginary
                    row[2 * j], row[2 * j + 1] = real, imaginary
                    row[pitch + 2 * j], row[pitch + 2 * j + 1] = -imaginary, real


@helper
def add_unpacked(gradient: Pointer, matrix: Pointer, site: Pointer, state: int, parts: int) -> None:
    """Add the gradient of one packed matrix to that of the cores."""
    width, pitch = site[WIDTH], site[PITCH]
    for i in range(site[DEPTH] // parts):
        target = at(gradient, site[SOURCE] + (i * site[STATES] + state) * width)
        row = at(matrix, parts * i * pitch)
        if parts == 1:
            for j in range(width):
                target[j] += row[j]
        else:
            for j in range(0, width, 2):
                target[j] += row[j] + row[pitch + j + 1]
                target[j + 1] += row[j + 1] - row[pitch + j]


@helper
def multiply_rows(out: Pointer, rows: Any, step: int, b: Pointer, depth: int, pitch: int) -> None:
    """`tile`, compiled once for all its callers."""
    tile(out, rows, step, b, depth, pitch)


@inlined
def chosen_rows(base: Pointer, stride: int, chosen: Pointer, first: int, stop: int) -> Any:
    """Return a tile of the rows `chosen[first:stop]`, the last repeated to fill it."""
    return (
        at(base, stride * chosen[first]),
        at(base, stride * chosen[min(first + 1, stop - 1)]),
        at(base, stride * chosen[min(first + 2, stop - 1)]),
        at(base, stride * chosen[min(first + 3, stop - 1)]),
    )


@helper
def matmul(
    out: Pointer, a: Pointer, count: int, stride: int, step: int, b: Pointer, depth: int, pitch: int
) -> None:
    """Set out = a @ b, where a[i, k] is at i * stride + k * step. `out` holds whole tiles."""
    for i in range(0, count, TILE):
        rows = (
            at(a, stride * i),
            at(a, stride * min(i + 1, count - 1)),
            at(a, stride * min(i + 2, count - 1)),
            at(a, stride * min(i + 3, count - 1)),
        )
        multiply_rows(at(out, i * pitch), rows, step, b, depth, pitch)


@inlined
def dot(a: Pointer, b: Pointer, size: int) -> float:
    sums = filled(a, 0)
    for k in range(0, size, lanes(a)):
        sums = sums + load(a, k) * load(b, k)
    return total(sums)


@inlined
def rescale(out: Pointer, values: Pointer, size: int) -> tuple[int, int]:
    """Copy values, divided by a power of two so that the largest is near 1.

    Returns that power's exponent, and the exponent of the smallest non-zero copy.
    """
    fraction_bits, bias = float_bits(values)
    top = magnitudes(load(values, 0))
    least = top - 1  # as an unsigned number, this puts zeros last
    for k in range(lanes(values), size, lanes(values)):
        sizes = magnitudes(load(values, k))
        top, least = maximum(top, sizes), unsigned_minimum(least, sizes - 1)
    shift = min((largest(top) >> fraction_bits) - bias, bias - 1)
    factor = powers(filled(top, -shift))
    for k in range(0, size, lanes(values)):
        store(out, k, load(values, k) * factor)
    smallest = unsigned_smallest(least) + 1
    exponent = (smallest >> fraction_bits) - bias
    return shift, exponent - shift - (fraction_bits if exponent == -bias else 0) if smallest else 0


@inlined
def is_sound(values: Pointer, size: int, num_used: int, floor: int) -> bool:
    """Return whether underflow has not harmed a product whose terms were 2**floor or more."""
    fraction_bits, bias = float_bits(values)
    if floor > _GROWTH - bias:
        return True
    # Terms may be lost, which is harmless if every entry dwarfs them.
    count = filled(exponents(load(values, 0)), 0)
    for k in range(0, size, lanes(values)):
        excess = exponents(load(values, k)) - (_GROWTH + fraction_bits - bias)
        count = count + minimum(maximum(excess, 0), 1)
    return integer_total(count) == num_used


@inlined
def split(values: Any, exponent: Any) -> tuple[Any, Any]:
    """Return the vector `values * 2**exponent` as mantissas near 1 and their exponents."""
    own = exponents(values)
    # Where `own` marks a zero, the second bound keeps a large `exponent` from hiding it.
    return values * powers(own * -1), maximum(
        minimum(own + exponent, own * 2 - ZERO_EXPONENT), ZERO_EXPONENT
    )


@inlined
def ldexp(values: Any, exponent: Any) -> Any:
    """Return the vector `values * 2**exponent`, also where the power alone is out of range."""
    half = shift_right(exponent, 1)
    return values * powers(half) * powers(exponent - half)


@helper
def sort_rows(order: Pointer, ends: Pointer, codes: Pointer, num_rows: int, num_codes: int) -> None:
    """List rows by their code, and set `ends[code]` to where its rows stop."""
    for code in range(num_codes):
        ends[code] = 0
    for row in range(num_rows):
        ends[codes[row]] += 1
    start = 0
    for code in range(num_codes):
        start, ends[code] = start + ends[code], start
    for row in range(num_rows):
        order[ends[codes[row]]] = row
        ends[codes[row]] += 1
