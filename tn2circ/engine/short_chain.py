"""Chains too small to repay compiling, walked in numpy, whose calls cost a fifth of torch's.

Each core is scaled so that it cannot lengthen a vector. Nothing then needs
rescaling, and an output far above the underflow range has lost nothing to it.
For any other output the methods return None, and the plan takes over.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tn2circ.limits import split_evenly
from tn2circ.scaled import UnitScaled

_BLOCK = 2**18  # multiply-adds; larger products would wake numpy's own threads
_MAX_GRADIENT_WORK = 2**25  # with more, the plan's overhead no longer shows
_MARGIN = 2.0**10  # for the number of terms that may have underflowed
_LIFT = 120  # in single precision rows start at this exponent, which doubles their range
_FAR = 300  # a gradient is safe while its three factors are within this exponent of 1
_quiet = np.errstate(all="ignore")  # results are checked instead


class ShortChain:
    """It takes the arguments of `PackedChain`. Its cores are (left, state*right)."""

    @_quiet
    def __init__(self, cores: Tensor, layout: np.ndarray) -> None:
        flat, self._offsets = cores.numpy(), layout[:, 0].tolist()
        self._states, self._ranks = layout[:, 2].tolist(), layout[:, 3].tolist()
        self._columns, self._size, self._shifts = layout[:, 4], len(flat), list[int]()
        self._block = max(1, _BLOCK // int(layout[:, 1:4].prod(1).max()))
        stacks = []
        for shape, run in itertools.groupby(layout.tolist(), lambda site: site[1:4]):
            size = math.prod(shape)
            stack = np.array([flat[site[0] : site[0] + size] for site in run], _wide(flat))
            stack = stack.reshape(len(stack), shape[0], -1)
            # No eigenvalue of a matrix exceeds its largest sum of magnitudes in a row.
            bounds = np.sqrt(abs(stack @ stack.conj().mT).sum(2).max(1))
            shifts, is_valid = np.frexp(bounds)[1], (bounds > 1e-140) & (bounds < math.inf)
            stack *= np.where(is_valid, np.ldexp(1.0, -shifts), math.nan)[:, None, None]
            stacks.append(stack)
            self._shifts += shifts.tolist()
        self._exponent, self._cores = sum(self._shifts), list(itertools.chain(*stacks))
        self._attempts = [(self._cores, 0)]
        if flat.dtype != _wide(flat):
            with contextlib.suppress(FloatingPointError), np.errstate(under="raise"):
                narrow = [core for stack in stacks for core in stack.astype(flat.dtype)]
                self._attempts.insert(0, (narrow, _LIFT))

    @_quiet
    def values(self, x: Tensor) -> UnitScaled | None:
        for cores, lift in self._attempts:
            blocks = [self._walk(cores, lift, states) for _, states in self._blocks(x)]
            values = np.concatenate(blocks)
            if (result := _checked(values, self._exponent - lift, cores[0].dtype)) is not None:
                return result
        return None

    @_quiet
    def squared_norm(self) -> UnitScaled | None:
        return _checked(self._grams()[0].trace().reshape(1, 1), 2 * self._exponent)

    @_quiet
    def value_gradient(self, x: Tensor, adjoint: UnitScaled) -> Tensor | None:
        """Return the gradient of the flat cores, given the adjoint of `values`."""
        if len(x) * sum([core.size for core in self._cores]) > _MAX_GRADIENT_WORK:
            return None
        cores, seeds = self._cores, self._seeds(adjoint, self._exponent)
        parts = [np.zeros_like(core) for core in cores]
        for rows, states in self._blocks(x):
            picks, lefts = self._picks(states), [np.ones((states.shape[1], 1), seeds.dtype)]
            for core, rank, pick in zip(cores, self._ranks, picks, strict=True):
                lefts.append(lefts[-1].dot(core).reshape(-1, rank).take(pick, 0))
            if not abs(lefts.pop()).min() > 2.0**-_FAR:
                return None
            rights = seeds[rows]
            for site in reversed(range(len(cores))):
                spread = np.zeros((len(rights), cores[site].shape[1]), seeds.dtype)
                spread.reshape(-1, self._ranks[site])[picks[site]] = rights
                parts[site] += lefts[site].conj().T.dot(spread)
                rights = spread.dot(cores[site].conj().T)
        return self._gradient(parts)

    @_quiet
    def norm_gradient(self, adjoint: UnitScaled) -> Tensor | None:
        """Return the gradient of the flat cores, given the adjoint of `squared_norm`."""
        (gram, halves), parts = self._grams(), []
        if not abs(gram.trace()) > 2.0**-_FAR:
            return None
        gram = 2 * self._seeds(adjoint, 2 * self._exponent).real * np.eye(len(gram))
        for core, half in zip(self._cores[::-1], halves[::-1], strict=True):
            parts.append(half.dot(gram))
            gram = core.reshape(half.shape).dot(gram).reshape(core.shape).dot(core.conj().T)
        return self._gradient(parts[::-1])

    def _blocks(self, x: Tensor) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield runs of rows, with their states as (site, row)."""
        has_variable = self._columns >= 0
        for rows in split_evenly(len(x), -(-len(x) // self._block)):
            states = np.zeros((len(self._ranks), rows.stop - rows.start), int)
            states[has_variable] = x.numpy()[rows].T[self._columns[has_variable]]
            yield rows, states

    def _picks(self, states: np.ndarray) -> np.ndarray:
        """Return where each row's state is, among the branches of all rows."""
        return np.multiply.outer(self._states, np.arange(states.shape[1])) + states

    def _walk(self, cores: list[np.ndarray], lift: int, states: np.ndarray) -> np.ndarray:
        """At both ends, all joint states are walked while they are fewer than the rows."""
        (stop, num_rows), counts, ranks = states.shape, self._states, self._ranks
        vectors, start = np.full((1, 1), 2.0**lift, cores[0].dtype), 0
        while start < stop and len(vectors) * counts[start] <= num_rows:
            vectors, start = vectors.dot(cores[start]).reshape(-1, ranks[start]), start + 1
        ends = np.ones((1, 1))  # in double precision, because they are not lifted
        while start < stop and ranks[-1] == 1 and ends.shape[1] * counts[stop - 1] <= num_rows:
            core, stop = self._cores[stop - 1], stop - 1
            ends = core.reshape(-1, ranks[stop]).dot(ends).reshape(len(core), -1)
        vectors, picks = vectors[_joint(states[:start], counts[:start])], self._picks(states)
        for site in range(start, stop):
            vectors = vectors.dot(cores[site]).reshape(-1, ranks[site]).take(picks[site], 0)
        if stop == len(cores):
            return vectors
        ends = ends.T[_joint(states[stop:], counts[stop:])]
        return np.einsum("nk,nk->n", vectors, ends)[:, None]

    def _grams(self) -> tuple[np.ndarray, list[np.ndarray]]:
        """Return the last Gram matrix, and each core times the one before it."""
        gram, halves = np.ones((1, 1)), []
        for core, rank in zip(self._cores, self._ranks, strict=True):
            halves.append(gram.dot(core).reshape(-1, rank))
            gram = core.reshape(-1, rank).conj().T.dot(halves[-1])
        return gram, halves

    def _seeds(self, adjoint: UnitScaled, exponent: int) -> np.ndarray:
        """Return an adjoint as plain numbers, with NaN for those that are too far from 1."""
        exponents = np.nan_to_num(adjoint.exponent.numpy() + exponent, neginf=0)
        factors = np.exp2(np.where(abs(exponents) < 2 * _FAR, exponents, math.nan))
        mantissas = adjoint.mantissa.resolve_conj().numpy()
        return (mantissas * factors).astype(self._cores[0].dtype)

    def _gradient(self, parts: list[np.ndarray]) -> Tensor | None:
        gradient = np.zeros(self._size, parts[0].dtype)
        for part, offset, shift in zip(parts, self._offsets, self._shifts, strict=True):
            np.multiply(part.ravel(), 2.0**-shift, out=gradient[offset : offset + part.size])
        return torch.from_numpy(gradient) if np.isfinite(gradient.sum()) else None


def _wide(array: np.ndarray) -> np.dtype:
    return np.promote_types(array.dtype, float)


def _joint(states: np.ndarray, counts: list[int]) -> np.ndarray:
    """Return each row's joint state, the first site slowest."""
    places = [math.prod(counts[site + 1 :]) for site in range(len(counts))]
    return np.array(places, int).dot(states)


def _checked(values: np.ndarray, exponent: int, dtype: Any = float) -> UnitScaled | None:
    sizes, limits = abs(values), np.finfo(dtype)
    if not sizes.min() > limits.tiny / limits.eps * _MARGIN:
        return None
    own = np.frexp(sizes)[1]
    parts = values * np.ldexp(1.0, -own), own + float(exponent)
    return UnitScaled(*map(torch.from_numpy, parts))
