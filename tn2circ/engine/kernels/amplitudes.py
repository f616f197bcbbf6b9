"""A chain's outputs at rows of states, and their gradients."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tn2circ.engine.kernels import threads, walk
from tn2circ.engine.kernels.blocks import COLUMN, STATES, TILE, WIDTH, Array
from tn2circ.engine.kernels.packed import PackedChain, reals
from tn2circ.engine.kernels.vectors import ZERO_EXPONENT
from tn2circ.limits import chunks, split_evenly
from tn2circ.scaled import UnitScaled
from tn2circ.scaled.per_unit import finite

_CACHE_BYTES = 2**20  # what a thread's rows may fill
_MIN_ROWS = 256  # that walk together, however little of the cache is theirs
_FAR = -ZERO_EXPONENT // 3  # an adjoint beyond this exponent overflows or vanishes anyway


class _Walked(NamedTuple):
    """The slots of a walk, the codes of its spans, and the rows that it flagged."""

    vectors: Array
    exponents: Array
    codes: Array
    flags: Array


def values(chain: PackedChain, x: Tensor) -> UnitScaled:
    """Return the chain's outputs, as (row, output)."""
    parts = real_values(chain, x, len(chain.sites))
    if chain.parts == 1:
        return parts
    parts = parts.reshape(len(x), -1, 2)
    top = parts.exponent.amax(2, keepdim=True)
    return UnitScaled(torch.view_as_complex(parts.relative_to(finite(top))), top[..., 0])


def real_values(chain: PackedChain, x: Tensor, num_sites: int) -> UnitScaled:
    """Return each row's vector after the first sites, with complex entries as pairs."""
    states, sites = _states(x), chain.sites[:num_sites]
    width = sites[-1, WIDTH]
    mantissas, exponents = np.empty((2, len(x), width))

    def solve(rows: slice | Array, is_exact: bool) -> Array:
        chosen = states[rows]
        walked = _walk(chain, sites, chosen, _one(len(chosen)), is_exact, keeps_all=False)
        mantissas[rows] = walked.vectors[0, :, :width]
        exponents[rows] = walked.exponents[0, :, :width]
        return walked.flags

    def solve_all(count: int, redone: Array | None) -> Array:
        is_exact = redone is not None
        workers = threads.num_workers(count * chain.row_work * (8 if is_exact else 1))
        max_rows = max(_MIN_ROWS, _CACHE_BYTES // (chain.stride * chain.dtype.itemsize))
        num_parts = len(chunks(count, 4 * num_sites * workers, max_rows))
        parts = split_evenly(count, min(count, -(-num_parts // workers) * workers))
        rows: list[Any] = parts if redone is None else [redone[part] for part in parts]
        return np.concatenate(threads.run(lambda part: solve(part, is_exact), rows, workers))

    if len(flagged := np.flatnonzero(solve_all(len(x), None))):
        solve_all(len(flagged), flagged)
    return UnitScaled.of(torch.from_numpy(mantissas), torch.from_numpy(exponents))


def add_value_gradients(
    chain: PackedChain, x: Tensor, adjoint: UnitScaled, gradient: Tensor
) -> None:
    """Add to `gradient`, which is like the cores, given the adjoint of `values`."""
    states, mirror, target = _states(x), chain.mirror, reals(gradient)
    seeds = reals(adjoint.mantissa).reshape(len(x), -1)
    seed_exponents = adjoint.exponent.numpy().repeat(chain.parts, axis=1)

    def add(rows: Array, is_exact: bool) -> Array:
        chosen, work = states[rows], len(rows) * chain.row_work
        left, right = threads.run(
            lambda end: _walk(end[0], end[0].sites, chosen, end[1], is_exact, keeps_all=True),
            [(chain, _one(len(rows))), (mirror, (seeds[rows], seed_exponents[rows]))],
            threads.num_workers(2 * work),
        )
        flags = left.flags | right.flags
        if not is_exact and not flags.all():  # a row's two scales must fit one factor
            scales = left.exponents[:-1, :, 0] + right.exponents[-2::-1, :, 0]
            flags |= scales.max(0) > np.finfo(chain.dtype).maxexp - 16

        def add_sites(part: slice) -> None:
            scratch = chain.floats(3, (max(len(rows), chain.stride) + TILE) * chain.stride)
            walk.add_outer_products(
                *(chain.sites, chain.parts, left.codes, is_exact, *left[:2], *right[:2], flags),
                *(part.start, part.stop, scratch, target),
            )

        if not flags.all():
            chain.over_sites(add_sites, work)
        return rows[flags != 0]

    rows = np.arange(len(x))
    row_bytes = 2 * len(chain.sites) * chain.stride * chain.dtype.itemsize
    max_rows = max(_MIN_ROWS, 2 * _CACHE_BYTES // row_bytes)  # a short chain is bound by calls
    redo = [add(rows[part], False) for part in chunks(len(x), row_bytes, max_rows)]
    rows = np.concatenate(redo)
    for part in chunks(len(rows), 2 * row_bytes, max_rows):
        add(rows[part], True)


def _one(num_rows: int) -> tuple[Array, Array]:
    """Return the mantissas and exponents of the number 1, for each row."""
    one, exponents = np.array([[1.0, 0.0]]), np.array([[0.0, -math.inf]])
    return one.repeat(num_rows, 0), exponents.repeat(num_rows, 0)


def _walk(
    chain: PackedChain,
    sites: Array,
    states: Array,
    start: tuple[Array, Array],
    is_exact: bool,
    keeps_all: bool,
) -> _Walked:
    (num_rows, width), stride = start[0].shape, chain.stride
    starts: Array = np.arange(len(sites) + 1)
    if not keeps_all:
        starts = starts[: walk.choose_spans(sites, num_rows, starts) + 1]
    codes = np.empty((len(starts) - 1, num_rows | 16), np.int32)  # no power of two apart
    walk.encode(states, sites[:, COLUMN].copy(), sites[:, STATES].copy(), starts, codes)

    num_slots = len(starts) if keeps_all else 1
    vectors = chain.floats(num_slots, num_rows, stride)
    exponents = chain.integers(num_slots, num_rows, stride if is_exact else 1)
    mantissas, own = np.frexp(start[0])
    own = np.where(mantissas == 0, ZERO_EXPONENT, own + start[1].clip(-_FAR, _FAR)).astype(int)
    top = own if is_exact else own.max(1, keepdims=True)
    vectors[0], exponents[0] = 0, ZERO_EXPONENT
    vectors[0, :, :width], exponents[0, :, :width] = np.ldexp(mantissas, own - top), top
    floors = np.where(mantissas == 0, 0, own - top - 1).min(1)
    flags = (floors < np.finfo(chain.dtype).minexp).astype(np.uint8)

    shape = (walk.MAX_SPAN + 2, (stride + TILE) * stride)
    scratch = chain.floats(*shape), chain.integers(*(shape if is_exact else (1, 1)))
    arguments = chain.matrices, sites, starts, codes, is_exact
    walk.walk(*arguments, vectors, exponents, floors, flags, *scratch)
    return _Walked(vectors, exponents, codes, flags)


def _states(x: Tensor) -> Array:
    """Return rows in one of the two dtypes that the kernels are compiled for."""
    return (x if x.dtype == torch.uint8 else x.long()).contiguous().numpy()
