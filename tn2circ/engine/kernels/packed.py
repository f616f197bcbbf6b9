"""The interface to the CPU kernels: torch tensors in and out, split over threads."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tn2circ.engine.kernels import blocks, draw, gram, threads, walk
from tn2circ.engine.kernels.blocks import COLUMN, DEPTH, PITCH, STATES, TILE, WIDTH, Array
from tn2circ.engine.kernels.vectors import VECTOR_BYTES, ZERO_EXPONENT
from tn2circ.limits import chunks, split_evenly
from tn2circ.scaled import UnitScaled

_CACHE_BYTES = 2**20  # what a thread's rows may fill
_MAX_GRADIENT_ROWS = 256
_DRAW_BLOCK = 256


class Walked(NamedTuple):
    """The slots of a walk, the codes of its spans, and the rows that it flagged."""

    vectors: Array
    exponents: Array
    codes: Array
    flags: Array


class PackedChain:
    """A chain's cores, laid out for the kernels.

    Args:
        cores: a flat tensor that holds each core as (left, state, right).
        layout: (site, 5): each core's offset, left rank, states, right rank, and variable or -1.
    """

    def __init__(self, cores: Tensor, layout: Array, is_mirrored: bool = False) -> None:
        self._cores, self._layout, self._parts = cores, layout, 1 + cores.is_complex()
        reals = _reals(cores)
        self._float, self._int = reals.dtype, np.dtype(f"i{reals.itemsize}")
        self._lanes = VECTOR_BYTES // reals.itemsize
        offsets, left, states, right, columns = (layout[::-1] if is_mirrored else layout).T
        depths, widths = (
            self._parts * r for r in ((right, left) if is_mirrored else (left, right))
        )
        pitches = self._pad(widths)
        sizes = states * depths * pitches
        table = [sizes.cumsum() - sizes, states, depths, widths, pitches, columns]
        self._sites = np.stack([*table, self._parts * offsets], axis=1)
        self._stride = int(max(pitches.max(), self._pad(depths[0])))
        self._work = int((depths * pitches).sum())  # for a row
        self._gram_work = int((sizes * (depths + widths)).sum())
        self._site_room = int(sizes.max()) + TILE * self._stride
        self._packed = _empty((int(sizes.sum()),), self._float)
        self._over_sites(
            lambda part: blocks.pack(
                reals, self._sites[part], self._parts, is_mirrored, self._packed
            ),
            32 * len(self._packed),
        )

    @functools.cached_property
    def _mirror(self) -> "PackedChain":
        return PackedChain(self._cores, self._layout, is_mirrored=True)

    def values(self, x: Tensor) -> UnitScaled:
        """Return the chain's outputs for each row of states, as (row, output)."""
        states, width = _states(x), self._sites[-1, WIDTH]
        mantissas, exponents = np.empty((2, len(x), width))

        def solve(rows: slice | Array, is_exact: bool) -> Array:
            chosen = states[rows]
            walked = self._walk(chosen, *self._start(len(chosen)), is_exact, keeps_all=False)
            mantissas[rows] = walked.vectors[0, :, :width]
            exponents[rows] = walked.exponents[0, :, :width]
            return walked.flags

        def solve_all(count: int, numbers: Array | None) -> Array:
            workers = threads.num_workers(count * self._work * (1 if numbers is None else 8))
            max_rows = max(256, _CACHE_BYTES // (self._stride * self._float.itemsize))
            num_parts = len(chunks(count, 4 * len(self._sites) * workers, max_rows))
            parts = split_evenly(count, min(count, -(-num_parts // workers) * workers))
            rows: list[Any] = parts if numbers is None else [numbers[part] for part in parts]
            return np.concatenate(
                threads.run(lambda r: solve(r, numbers is not None), rows, workers)
            )

        if len(flagged := np.flatnonzero(solve_all(len(x), None))):
            solve_all(len(flagged), flagged)
        return self._join(mantissas, exponents)

    def add_value_gradients(self, x: Tensor, adjoint: UnitScaled, gradient: Tensor) -> None:
        """Add to `gradient`, which is like the cores, given the adjoint of `values(x)`."""
        states, mirror, target = _states(x), self._mirror, _reals(gradient)
        seeds = _reals(adjoint.mantissa).reshape(len(x), -1)
        seed_exponents = adjoint.exponent.numpy().repeat(self._parts, axis=1)

        def add(rows: Array, is_exact: bool) -> Array:
            chosen, work = states[rows], len(rows) * self._work
            ends = [(self, *self._start(len(rows))), (mirror, seeds[rows], seed_exponents[rows])]
            left, right = threads.run(
                lambda end: end[0]._walk(chosen, end[1], end[2], is_exact, keeps_all=True),
                ends,
                threads.num_workers(2 * work),
            )
            flags = left.flags | right.flags
            if not is_exact and not flags.all():  # a row's two scales must fit one factor
                scales = left.exponents[:-1, :, 0] + right.exponents[-2::-1, :, 0]
                flags |= scales.max(0) > np.finfo(self._float).maxexp - 16

            def add_sites(part: slice) -> None:
                room = (max(len(rows), self._stride) + TILE) * self._stride
                walk.add_outer_products(
                    *(self._sites, self._parts, left.codes, is_exact, *left[:2], *right[:2], flags),
                    *(part.start, part.stop, _empty((3, room), self._float), target),
                )

            if not flags.all():
                self._over_sites(add_sites, work)
            return rows[flags != 0]

        rows = np.arange(len(x))
        row_bytes = 2 * len(self._sites) * self._stride * self._float.itemsize
        redo = [add(rows[part], False) for part in chunks(len(x), row_bytes, _MAX_GRADIENT_ROWS)]
        rows = np.concatenate(redo)
        for part in chunks(len(rows), 2 * row_bytes, _MAX_GRADIENT_ROWS):
            add(rows[part], True)

    def squared_norm(self) -> UnitScaled:
        """Return the sum of |output|^2 over all outputs and states, as (1, 1)."""
        return self._trace(*self._walk_gram(1, keeps_all=False))

    def add_squared_norm_gradients(self, adjoint: UnitScaled, gradient: Tensor) -> None:
        """Add to `gradient`, which is like the cores, given the adjoint of `squared_norm()`."""
        ends = [(self, 1), (self._mirror, self._sites[-1, WIDTH])]
        left, right = threads.run(
            lambda end: end[0]._walk_gram(end[1], keeps_all=True),
            ends,
            threads.num_workers(2 * self._gram_work),
        )
        exponent, seed_exponent = self._trace(*left).exponent.item(), adjoint.exponent.item()
        if -math.inf in (exponent, seed_exponent):
            return
        seed, target = (adjoint.mantissa.real.item(), int(seed_exponent)), _reals(gradient)

        def add_sites(part: slice) -> None:
            gram.add_gram_gradients(
                *(self._packed, self._sites, self._parts, left, right, int(exponent // 2), seed),
                *(part.start, part.stop, _empty((2, self._site_room), self._float), target),
            )

        self._over_sites(add_sites, self._gram_work)

    def draw(self, samples: Tensor, seed: int) -> None:
        """Fill the rows of `samples`, taking the cores as isometries from their left bond."""
        out = samples.numpy()

        def draw_rows(rows: slice) -> None:
            vectors = _empty((_DRAW_BLOCK, self._stride), self._float)
            scratch = _empty((TILE, self._stride), self._float)
            arguments = self._packed, self._sites, np.uint64(seed), rows.start
            draw.draw(*arguments, vectors, scratch, out[rows])

        workers = threads.num_workers(len(out) * len(self._packed))
        threads.run(draw_rows, split_evenly(len(out), workers), workers)

    def _start(self, num_rows: int) -> tuple[Array, Array]:
        """Return the mantissas and exponents of the number 1, for each row."""
        one, exponents = np.array([[1.0, 0.0]]), np.array([[0.0, -math.inf]])
        return one.repeat(num_rows, 0), exponents.repeat(num_rows, 0)

    def _walk(
        self, states: Array, start: Array, start_exponents: Array, is_exact: bool, keeps_all: bool
    ) -> Walked:
        sites, (num_rows, width) = self._sites, start.shape
        starts = np.arange(len(sites) + 1)
        if not keeps_all:
            starts = starts[: walk.choose_spans(sites, num_rows, starts) + 1]
        codes = np.empty((len(starts) - 1, num_rows | 16), np.int32)  # no power of two apart
        walk.encode(states, sites[:, COLUMN].copy(), sites[:, STATES].copy(), starts, codes)

        num_slots = len(starts) if keeps_all else 1
        vectors = _empty((num_slots, num_rows, self._stride), self._float)
        exponents = _empty((num_slots, num_rows, self._stride if is_exact else 1), self._int)
        own = np.where(start == 0, ZERO_EXPONENT, np.frexp(start)[1] + start_exponents).astype(int)
        top = own if is_exact else own.max(1, keepdims=True)
        vectors[0], exponents[0] = 0, ZERO_EXPONENT
        vectors[0, :, :width] = np.ldexp(np.frexp(start)[0], own - top)
        exponents[0, :, :width] = top
        floors = np.where(start == 0, 0, own - top - 1).min(1)
        flags = (floors < np.finfo(self._float).minexp).astype(np.uint8)

        shape = (walk.MAX_SPAN + 2, (self._stride + TILE) * self._stride)
        scratch = _empty(shape, self._float), _empty(shape if is_exact else (1, 1), self._int)
        arguments = self._packed, sites, starts, codes, is_exact
        walk.walk(*arguments, vectors, exponents, floors, flags, *scratch)
        return Walked(vectors, exponents, codes, flags)

    def _walk_gram(self, rank: int, keeps_all: bool) -> tuple[Array, Array, Array]:
        """Walk from the identity on the first `rank` units."""
        widths = np.append(self._sites[0, DEPTH], self._sites[:, WIDTH])
        pitches = self._pad(widths)
        sizes = np.stack([(widths + TILE) * pitches, pitches], axis=1)
        if keeps_all:
            places = sizes.cumsum(0) - sizes
        else:
            places = np.arange(len(sizes))[:, None] % 2 * sizes.max(0)
        lengths = (places + sizes).max(0)
        grams, scales = _empty(lengths[:1], self._float), _empty(lengths[1:], self._int)
        is_used = np.arange(pitches[0]) < rank
        grams[: widths[0] * pitches[0]] = np.diag(is_used)[: widths[0]].ravel()
        scales[: pitches[0]] = np.where(is_used, 0, ZERO_EXPONENT)
        scratch = _empty((3, self._site_room), self._float), _empty((2, self._stride), self._int)
        gram.walk_gram(self._packed, self._sites, places, grams, scales, *scratch)
        return places, grams, scales

    def _trace(self, places: Array, grams: Array, scales: Array) -> UnitScaled:
        width, pitch = self._sites[-1, [WIDTH, PITCH]]
        diagonal = torch.from_numpy(grams[places[-1, 0] :: pitch + 1][:width].copy())
        exponents = torch.from_numpy(2.0 * scales[places[-1, 1] :][:width])
        return UnitScaled.of(diagonal.to(self._cores.dtype), exponents).sum(0).reshape(1, 1)

    def _join(self, mantissas: Array, exponents: Array) -> UnitScaled:
        """Return real outputs, or their pairs as complex ones."""
        parts = UnitScaled.of(torch.from_numpy(mantissas), torch.from_numpy(exponents))
        if self._parts == 1:
            return parts
        parts = parts.reshape(len(mantissas), -1, 2)
        top = parts.exponent.amax(2, keepdim=True)
        pairs = parts.relative_to(top.nan_to_num(neginf=0.0))
        return UnitScaled(torch.view_as_complex(pairs), top[..., 0])

    def _over_sites(self, task: Callable[[slice], None], work: int) -> None:
        workers = threads.num_workers(work)
        threads.run(task, split_evenly(len(self._sites), workers), workers)

    def _pad(self, widths: Array) -> Array:
        return -(-widths // self._lanes) * self._lanes


def _empty(shape: Sequence[int] | Array, dtype: np.dtype) -> Array:
    """Return an array whose first vector is aligned."""
    size = math.prod(map(int, shape)) * dtype.itemsize
    memory = np.empty(size + VECTOR_BYTES, np.uint8)
    start = -memory.__array_interface__["data"][0] % VECTOR_BYTES
    return memory[start : start + size].view(dtype).reshape(shape)


def _reals(tensor: Tensor) -> Array:
    array = tensor.resolve_conj().contiguous().numpy().reshape(-1)
    return array.view(array.real.dtype)


def _states(x: Tensor) -> Array:
    """Return rows in one of the two dtypes that the kernels are compiled for."""
    return (x if x.dtype == torch.uint8 else x.long()).contiguous().numpy()
