"""The three loops over a chain's spans, each in one launch. Importing this imports Triton.

Each launcher returns what its plain twin does: `tiles.walk`, `norms._walk` and `samples._draw`.
A kernel is compiled for each rank, and masks its blocks, which are powers of two.
"""

# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from tn2circ.engine.gpu.cores import Scaled

_WALK_BYTES = 2**14  # of matrices that a block of 128 threads holds in registers
_DRAW_ROWS = 32
_OPTIONS = {"enable_fp_fusion": True}  # Triton's default for it is changing


def suits_grams(rank: int, states: int) -> bool:
    """With more work a site, one multiprocessor is slower than launching on all of them."""
    return states * _block(rank) ** 3 <= 2**18


def suits_draws(rank: int, states: int) -> bool:
    """Likewise; and a larger matrix would not stay in the registers."""
    return rank <= 64 and states * _block(rank) ** 2 <= 2**16


def _block(rank: int) -> int:
    """Return the side of the blocks that hold a matrix; `tl.dot` sums 16 terms at least."""
    return max(16, triton.next_power_of_2(rank))


def walk(tables: Tensor, codes: Tensor, vectors: Tensor) -> Scaled:
    (num_spans, num_rows), rank = codes.shape, vectors.shape[1]
    trail = vectors.new_empty(num_spans + 1, num_rows, rank)
    trail[0], shifts = vectors, codes.new_empty(codes.shape, dtype=torch.int32)
    width, entries = triton.next_power_of_2(rank), _WALK_BYTES // tables.itemsize
    depth = min(width, entries // width)
    rows = min(32, entries // (depth * width))
    _walk[(triton.cdiv(num_rows, rows),)](
        *(tables.contiguous(), codes.contiguous(), trail, shifts),
        *(num_spans, num_rows, tables.shape[1], rank, rows, depth, width),
        **_OPTIONS,
    )
    return Scaled(trail[1:], shifts)


def walk_grams(cores: Tensor, starts: Tensor) -> Scaled:
    count, length, rank, states, _ = cores.shape
    trail = cores.new_empty(count, length, rank, rank)
    trail[:, 0], shifts = starts, cores.new_zeros(count, length, dtype=torch.int32)
    _walk_grams[(count,)](
        cores.contiguous(), trail, shifts, length, states, rank, _block(rank), **_OPTIONS
    )
    return Scaled(trail, shifts)


def draw(tables: Tensor, levels: Tensor) -> Tensor:
    (length, rank, states, _), num_rows = tables.shape, levels.shape[1]
    codes = levels.new_empty(levels.shape, dtype=torch.long)
    _draw[(triton.cdiv(num_rows, _DRAW_ROWS),)](
        *(tables.contiguous(), levels.contiguous(), codes, num_rows),
        *(length, states // 2, rank, _DRAW_ROWS, _block(rank)),
        num_warps=8 if rank > 32 else 4,  # fewer would spill registers
        **_OPTIONS,
    )
    return codes


@triton.jit
def _scale(top):
    """Return the power of two that brings a size near 1, and the exponent that it takes."""
    if top.dtype == tl.float64:
        biased = tl.maximum(top.to(tl.int64, bitcast=True) >> 52, 1)
        factor, shift = ((2045 - biased) << 52).to(tl.float64, bitcast=True), biased - 1022
    else:
        biased = tl.maximum(top.to(tl.int32, bitcast=True) >> 23, 1)
        factor, shift = ((253 - biased) << 23).to(tl.float32, bitcast=True), biased - 126
    return factor, shift.to(tl.int32)


@triton.jit
def _dot(a, b):
    return tl.dot(a, b, input_precision="ieee", out_dtype=tl.float64)


@triton.jit(do_not_specialize=["num_spans", "num_rows", "num_codes"])
def _walk(
    tables,
    codes,
    trail,
    shifts,
    num_spans,
    num_rows,
    num_codes,
    RANK: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """Each row reads its own matrix, `DEPTH` of its rows at a time, whatever the states."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    is_row, j = rows < num_rows, tl.arange(0, WIDTH)
    is_entry = is_row[:, None] & (j < RANK)[None, :]
    vectors = tl.load(trail + rows[:, None] * RANK + j[None, :], is_entry, 0)
    first = tl.zeros((), tl.int64)  # of this span's matrices, among all
    while num_spans > 0:
        factors, shift = _scale(tl.max(tl.abs(vectors), 1))
        tl.store(shifts + rows, shift, is_row)
        matrices = tables + (first + tl.load(codes + rows, is_row, 0)) * (RANK * RANK)
        terms = tl.zeros((ROWS, DEPTH, WIDTH), vectors.dtype)
        for start in range(0, RANK, DEPTH):
            i = start + tl.arange(0, DEPTH)
            is_used = is_row[:, None] & (i < RANK)[None, :]
            part = tl.load(trail + rows[:, None] * RANK + i[None, :], is_used, 0)
            entries = matrices[:, None, None] + (i[:, None] * RANK + j[None, :])[None, :, :]
            matrix = tl.load(entries, is_used[:, :, None] & (j < RANK)[None, None, :], 0)
            terms += (part * factors[:, None])[:, :, None] * matrix
        vectors, rows = tl.sum(terms, 1), rows + num_rows
        tl.store(trail + rows[:, None] * RANK + j[None, :], vectors, is_entry)
        tl.debug_barrier()  # other threads of this block read those entries next
        first, num_spans = first + num_codes, num_spans - 1


@triton.jit
def _walk_grams(
    cores,
    trail,
    shifts,
    LENGTH: tl.constexpr,
    STATES: tl.constexpr,
    RANK: tl.constexpr,
    BLOCK: tl.constexpr,
):
    i, j = tl.arange(0, BLOCK)[:, None], tl.arange(0, BLOCK)[None, :]
    is_entry, first = (i < RANK) & (j < RANK), tl.program_id(0).to(tl.int64) * LENGTH
    gram = tl.load(trail + first * (RANK * RANK) + i * RANK + j, is_entry, 0)
    for step in range(LENGTH - 1):
        site, total = first + step, tl.zeros((BLOCK, BLOCK), tl.float64)
        for state in tl.range(STATES, loop_unroll_factor=2):
            core = tl.load(cores + ((site * RANK + i) * STATES + state) * RANK + j, is_entry, 0)
            total += _dot(tl.trans(core), _dot(gram, core))
        factor, shift = _scale(tl.max(tl.abs(total)))
        gram = total * factor
        tl.store(trail + ((site + 1) * RANK + i) * RANK + j, gram, is_entry)
        tl.store(shifts + site + 1, shift)


@triton.jit(do_not_specialize=["num_rows"])
def _draw(
    tables,
    levels,
    codes,
    num_rows,
    LENGTH: tl.constexpr,
    STATES: tl.constexpr,
    RANK: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    i, j = tl.arange(0, BLOCK)[:, None], tl.arange(0, BLOCK)[None, :]
    is_row, is_entry = rows < num_rows, (i < RANK) & (j < RANK)
    offsets = i * (2 * STATES * RANK) + j
    vectors = tl.zeros((ROWS, BLOCK), tl.float64) + (j == 0).to(tl.float64)
    for _ in range(LENGTH):
        form = tl.load(tables + offsets + (STATES - 1) * RANK, is_entry, 0)
        total = tl.sum(_dot(vectors, form) * vectors, 1)
        threshold = tl.minimum(total, total * tl.load(levels + rows, is_row, 1))
        code = tl.zeros((ROWS,), tl.int32)
        for state in range(STATES - 1):
            form = tl.load(tables + offsets + state * RANK, is_entry, 0)
            code += (tl.sum(_dot(vectors, form) * vectors, 1) < threshold).to(tl.int32)
        branch = tl.zeros((ROWS, BLOCK), tl.float64)
        for state in range(STATES):
            core = tl.load(tables + offsets + (STATES + state) * RANK, is_entry, 0)
            branch = tl.where((code == state)[:, None], _dot(vectors, core), branch)
        vectors = branch * _scale(tl.max(tl.abs(branch), 1))[0][:, None]
        tl.store(codes + rows, code, is_row)
        tables, rows = tables + 2 * STATES * RANK * RANK, rows + num_rows
