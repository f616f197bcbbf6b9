"""Rows' vectors walked along a chain, and the gradient that two such walks give.

Neighbouring sites form a span. The product of a span's matrices is made once
for each joint state that occurs, so a row takes one product per span. A walk
keeps one exponent per row and flags the rows it cannot vouch for, or else
keeps one per unit.
"""

import numpy as np

from tn2circ.engine.kernels.blocks import (
    DEPTH,
    OFFSET,
    PITCH,
    STATES,
    TILE,
    WIDTH,
    Array,
    Pointer,
    add_unpacked,
    chosen_rows,
    is_sound,
    ldexp,
    matmul,
    multiply_rows,
    rescale,
    sort_rows,
    split,
)
from tn2circ.engine.kernels.vectors import (
    ZERO_EXPONENT,
    at,
    filled,
    helper,
    kernel,
    lanes,
    load,
    magnitudes,
    maximum,
    powers,
    store,
)

MAX_SPAN = 12
_MAX_CODES = 4096
_ROW_OVERHEAD = 1000  # what a row costs at each span beside its product, in multiply-adds


@kernel
def choose_spans(sites: Array, num_rows: int, starts: Array) -> int:
    """Set where spans start, each growing while its cost per site falls; return their number."""
    count = first = 0
    while first < len(sites):
        depth, codes, stop = sites[first, DEPTH], sites[first, STATES], first + 1
        building, cost = 0, num_rows * (depth * sites[first, PITCH] + _ROW_OVERHEAD)
        while stop < min(len(sites), first + MAX_SPAN):
            codes *= sites[stop, STATES]
            building += (
                min(codes, num_rows) * (depth + TILE) * sites[stop, DEPTH] * sites[stop, PITCH]
            )
            longer = building + num_rows * (depth * sites[stop, PITCH] + _ROW_OVERHEAD)
            if codes > _MAX_CODES or longer / (stop + 1 - first) > cost / (stop - first):
                break
            cost, stop = longer, stop + 1
        starts[count], count, first = first, count + 1, stop
    starts[count] = len(sites)
    return count


@kernel
def encode(x: Array, columns: Array, states: Array, starts: Array, codes: Array) -> None:
    """Set codes[span, row] to the row's joint state on that span, its first site slowest."""
    for row in range(len(x)):
        values, site = at(x, row * x.shape[1]), 0
        for span in range(len(starts) - 1):
            code, stop = 0, at(starts, span)[1]
            while site < stop:
                column = at(columns, site)[0]
                code = code * at(states, site)[0] + (values[column] if column >= 0 else 0)
                site += 1
            at(codes, span * codes.shape[1])[row] = code


@helper
def _exact_product(
    out: Pointer,
    out_exponents: Pointer,
    row: Pointer,
    row_exponents: Pointer,
    matrix: Pointer,
    matrix_exponents: Pointer,
    depth: int,
    pitch: int,
) -> None:
    """Multiply a row by a matrix, shifting each output by the largest of its own terms."""
    for j in range(0, pitch, lanes(out)):
        top = filled(out_exponents, ZERO_EXPONENT)
        for i in range(depth):
            top = maximum(top, load(matrix_exponents, i * pitch + j) + row_exponents[i])
        sums = filled(out, 0)
        for i in range(depth):
            shift = load(matrix_exponents, i * pitch + j) + row_exponents[i] - top
            sums = sums + load(matrix, i * pitch + j) * row[i] * powers(shift)
        mantissas, exponents = split(sums, top)
        store(out, j, mantissas)
        store(out_exponents, j, exponents)


@kernel
def walk(
    packed: Array,
    sites: Array,
    starts: Array,
    codes: Array,
    is_exact: bool,
    vectors: Array,
    exponents: Array,
    floors: Array,
    flags: Array,
    scratch: Array,
    scratch_exponents: Array,
) -> None:
    """Multiply each row's vector by its matrices.

    Args:
        vectors: (slot, row, unit), starting from slot 0. Either one slot is
            overwritten, or there is one more for the end of each span.
        exponents: (slot, row, unit) if exact, else (slot, row, 1).
        floors: the exponent of each row's smallest non-zero entry.
        flags: set where a row may have lost something to underflow.
        scratch: (MAX_SPAN + 2, room for the largest matrix), as is the next.
    """
    num_slots, num_rows, stride = vectors.shape
    exponent_stride = exponents.shape[2]
    order = np.empty(num_rows, np.int32)
    ends = np.empty(max(_MAX_CODES, sites[:, STATES].max()), np.int32)
    # For each level of the span: its state, and the scale, floor and soundness of the product.
    digits, shifts = np.empty(MAX_SPAN, np.int64), np.empty(MAX_SPAN, np.int64)
    lows, sound = np.empty(MAX_SPAN, np.int64), np.empty(MAX_SPAN, np.bool_)
    room = scratch.shape[1]
    factor, factor_exponents = at(scratch, MAX_SPAN * room), at(scratch_exponents, MAX_SPAN * room)
    out, out_exponents = at(factor, room), at(factor_exponents, room)
    num_flagged = 0

    for span in range(len(starts) - 1):
        first, length = starts[span], starts[span + 1] - starts[span]
        depth, num_codes = sites[first, DEPTH], 1
        for level in range(length):
            num_codes *= sites[first + level, STATES]
            digits[level] = -1
        sort_rows(at(order, 0), at(ends, 0), at(codes, span * codes.shape[1]), num_rows, num_codes)
        slot, next_slot = (span, span + 1) if num_slots > 1 else (0, 0)
        old, new = at(vectors, slot * num_rows * stride), at(vectors, next_slot * num_rows * stride)
        old_exponents = at(exponents, slot * num_rows * exponent_stride)
        new_exponents = at(exponents, next_slot * num_rows * exponent_stride)

        stop = 0
        for code in range(num_codes):
            start, stop = stop, ends[code]
            if start == stop:
                continue
            # Codes come in order, so the products of their common first sites are still there.
            is_stale, place, rest = False, num_codes, code
            for level in range(length):
                site = at(sites, (first + level) * sites.shape[1])
                place //= site[STATES]
                state, rest = rest // place, rest % place
                is_stale, digits[level] = is_stale or state != digits[level], state
                if not is_stale:
                    continue
                inner, pitch = site[DEPTH], site[PITCH]
                matrix = at(packed, site[OFFSET] + state * inner * pitch)
                table = at(scratch, level * room)
                table_exponents = at(scratch_exponents, level * room)
                target = factor if level else table
                before = sites[first + level - 1, PITCH]
                if is_exact:
                    target_exponents = factor_exponents if level else table_exponents
                    for k in range(0, inner * pitch, lanes(out)):
                        mantissas, own = split(load(matrix, k), filled(out_exponents, 0))
                        store(target, k, mantissas)
                        store(target_exponents, k, own)
                    for i in range(depth if level else 0):
                        _exact_product(
                            at(table, i * pitch),
                            at(table_exponents, i * pitch),
                            at(table, i * before - room),
                            at(table_exponents, i * before - room),
                            factor,
                            factor_exponents,
                            inner,
                            pitch,
                        )
                    continue
                shift, low = rescale(target, matrix, inner * pitch)
                sound[level] = True
                if level:
                    matmul(
                        table, at(table, -room), depth, before, np.int64(1), factor, inner, pitch
                    )
                    size, used = depth * pitch, depth * site[WIDTH]
                    sound[level] = sound[level - 1] and is_sound(
                        table, size, used, lows[level - 1] + low
                    )
                    own_shift, low = rescale(table, table, size)
                    shift += own_shift + shifts[level - 1]
                shifts[level], lows[level] = shift, low

            last = length - 1
            width, pitch = sites[first + last, WIDTH], sites[first + last, PITCH]
            table, table_exponents = at(scratch, last * room), at(scratch_exponents, last * room)
            if is_exact:
                for position in range(start, stop):
                    offset = order[position] * stride
                    row_at, row_exponents = at(old, offset), at(old_exponents, offset)
                    _exact_product(
                        out,
                        out_exponents,
                        row_at,
                        row_exponents,
                        table,
                        table_exponents,
                        depth,
                        pitch,
                    )
                    for k in range(0, pitch, lanes(out)):
                        store(new, offset + k, load(out, k))
                        store(new_exponents, offset + k, load(out_exponents, k))
                continue
            table_shift, table_low, is_table_sound = shifts[last], lows[last], sound[last]
            row_floors, row_flags = at(floors, 0), at(flags, 0)
            for position in range(start, stop, TILE):
                rows = chosen_rows(old, stride, at(order, 0), position, stop)
                multiply_rows(out, rows, np.int64(1), table, depth, pitch)
                for k in range(min(TILE, stop - position)):
                    row, product = at(order, position)[k], at(out, k * pitch)
                    floor = row_floors[row] + table_low
                    if not (is_table_sound and is_sound(product, pitch, width, floor)):
                        num_flagged += 1 - row_flags[row]
                        row_flags[row] = 1
                    shift, row_floors[row] = rescale(at(new, row * stride), product, pitch)
                    new_exponents[row] = old_exponents[row] + shift + table_shift
        if num_flagged == num_rows:
            return


@kernel
def add_outer_products(
    sites: Array,
    parts: int,
    codes: Array,
    is_exact: bool,
    lefts: Array,
    left_exponents: Array,
    rights: Array,
    right_exponents: Array,
    flags: Array,
    first: int,
    last: int,
    scratch: Array,
    gradient: Array,
) -> None:
    """Add the gradients of the sites from `first` up to `last`, for the rows not flagged.

    `lefts` and `rights` hold every slot of a walk from each end.
    """
    _, num_rows, stride = lefts.shape
    order, ends = np.empty(num_rows, np.int32), np.empty(sites[:, STATES].max(), np.int32)
    matrix, a, b = at(scratch, 0), at(scratch, scratch.shape[1]), at(scratch, 2 * scratch.shape[1])
    for number in range(first, last):
        site, mirror = at(sites, number * sites.shape[1]), len(sites) - 1 - number
        depth, pitch = site[DEPTH], site[PITCH]
        sort_rows(
            at(order, 0), at(ends, 0), at(codes, number * codes.shape[1]), num_rows, site[STATES]
        )
        stop = 0
        for state in range(site[STATES]):
            start, stop, count = stop, ends[state], 0
            if is_exact and start < stop:
                for k in range(0, depth * pitch, lanes(a)):
                    store(matrix, k, filled(matrix, 0))
            for position in range(start, stop):
                row = order[position]
                if flags[row]:
                    continue
                here, there = number * num_rows + row, mirror * num_rows + row
                left, right = at(lefts, here * stride), at(rights, there * stride)
                if is_exact:
                    for i in range(depth):
                        left_exponent = at(left_exponents, here * stride)[i]
                        for j in range(0, pitch, lanes(a)):
                            exponent = load(at(right_exponents, there * stride), j) + left_exponent
                            term = ldexp(load(right, j) * left[i], exponent)
                            store(matrix, i * pitch + j, load(matrix, i * pitch + j) + term)
                else:
                    scale = at(left_exponents, here)[0] + at(right_exponents, there)[0]
                    factor = powers(filled(magnitudes(load(left, 0)), scale))
                    for k in range(0, depth, lanes(a)):
                        store(a, count * stride + k, load(left, k) * factor)
                    for k in range(0, pitch, lanes(a)):
                        store(b, count * pitch + k, load(right, k))
                count += 1
            if count:
                if not is_exact:
                    matmul(matrix, a, depth, np.int64(1), stride, b, count, pitch)
                add_unpacked(at(gradient, 0), matrix, site, state, parts)
