"""Chains too small to repay compiling, walked in numpy, whose calls cost a fifth of torch's.

Each core is scaled so that it cannot lengthen a vector. Nothing then needs
rescaling, and an output far above the underflow range has lost nothing to it.
For any other output the methods return None, and the plan takes over.
"""

import math

import numpy as np
import torch
from torch import Tensor

from tn2circ.scaled import UnitScaled

_BLOCK = 2**18  # multiply-adds; larger products would wake numpy's own threads
_MARGIN = 2.0**10  # for the number of terms that may have underflowed


class ShortChain:
    """It takes the arguments of `PackedChain`."""

    def __init__(self, cores: Tensor, layout: np.ndarray) -> None:
        flat, self._exponent = cores.numpy(), 0
        self._states, self._columns = layout[:, 2], layout[:, 4]
        self._ranks = layout[:, 3].tolist()
        self._block = _BLOCK // int(layout[:, 1:4].prod(1).max())
        wide = []
        with np.errstate(all="ignore"):
            for offset, left, states, right, _ in layout.tolist():
                core = flat[offset : offset + left * states * right].reshape(left, -1)
                core = core.astype(np.promote_types(flat.dtype, float))
                # No eigenvalue of a matrix exceeds its largest sum of magnitudes in a row.
                bound = math.sqrt(abs(core.dot(core.conj().T)).sum(1).max())
                shift = math.frexp(bound)[1]
                wide.append(core * (2.0**-shift if 1e-140 < bound < math.inf else math.nan))
                self._exponent += shift
            is_wide = flat.dtype == wide[0].dtype
            self._attempts = [wide] if is_wide else [[c.astype(flat.dtype) for c in wide], wide]

    def values(self, x: Tensor) -> UnitScaled | None:
        rows = x.numpy()
        for cores in self._attempts:
            with np.errstate(all="ignore"):
                starts = range(0, len(rows), self._block)
                blocks = [self._walk(cores, rows[k : k + self._block]) for k in starts]
            if (result := _checked(np.concatenate(blocks), self._exponent)) is not None:
                return result
        return None

    def squared_norm(self) -> UnitScaled | None:
        gram = np.ones((1, 1))
        with np.errstate(all="ignore"):
            for core, rank in zip(self._attempts[-1], self._ranks, strict=True):
                gram = core.reshape(-1, rank).conj().T.dot(gram.dot(core).reshape(-1, rank))
        return _checked(gram.trace().reshape(1, 1), 2 * self._exponent)

    def _walk(self, cores: list[np.ndarray], rows: np.ndarray) -> np.ndarray:
        picks = self._states[:, None] * np.arange(len(rows))
        has_variable = self._columns >= 0
        picks[has_variable] += rows.T[self._columns[has_variable]].astype(int)
        vectors = np.ones((len(rows), 1), cores[0].dtype)
        for core, rank, pick in zip(cores, self._ranks, picks, strict=True):
            vectors = vectors.dot(core).reshape(-1, rank).take(pick, 0)
        return vectors


def _checked(values: np.ndarray, exponent: int) -> UnitScaled | None:
    sizes, limits = abs(values), np.finfo(values.dtype)
    if not sizes.min() > limits.tiny / limits.eps * _MARGIN:
        return None
    own = np.frexp(sizes)[1]
    parts = values * np.ldexp(1.0, -own), own + float(exponent)
    return UnitScaled(*map(torch.from_numpy, parts))
