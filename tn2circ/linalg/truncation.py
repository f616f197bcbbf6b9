"""The truncated SVD, and the account of what a sweep of them discards."""

import cmath
import itertools
import math

import torch
from torch import Tensor

from tn2circ.arrays import as_count, as_finite
from tn2circ.linalg.factors import triangle

_MIN_GRAM_SIZE = 256  # entries, below which the Gram matrix saves no time
_RESOLVED = 1e-7  # the share of the squared norm that a Gram matrix gives to about eight digits
_SWEEP_NOISE = 2e-15  # what a sweep's rounding leaves in each singular value, relative to the norm


def svd(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Return the left singular vectors and the singular values."""
    if matrix.shape[1] > 2 * len(matrix):
        matrix = triangle(matrix.mT).mT
    try:
        vectors, values, _ = torch.linalg.svd(matrix, full_matrices=False)
        if cmath.isfinite((values.sum() + vectors.sum()).item()):
            return vectors, values
    except torch.linalg.LinAlgError:
        pass
    # Divide and conquer can fail to converge where QR iteration, which is slower, does not.
    import scipy.linalg

    u, s, _ = scipy.linalg.svd(matrix.numpy(force=True), full_matrices=False, lapack_driver="gesvd")
    return torch.from_numpy(u).to(matrix.device), torch.from_numpy(s).to(matrix.device)


class Truncation:
    """Truncates `num_bonds` bonds in turn, within one relative tolerance for them all.

    Singular values that are only the rounding of `dtype` are dropped, and not counted.
    """

    def __init__(
        self, max_rank: int | None, tol: float, dtype: torch.dtype, num_bonds: int
    ) -> None:
        self.max_rank = None if max_rank is None else as_count(max_rank, "max_rank")
        self.tol = as_finite(tol, "tol")
        if self.tol < 0:
            raise ValueError(f"tol is {tol}. Give a relative error of 0 or more, such as 1e-8.")
        self.dtype, self._epsilon, self._num_bonds = dtype, torch.finfo(dtype).eps, num_bonds
        self._discarded, self._gram_would_do = 0.0, False

    @property
    def error(self) -> float:
        """The root of the summed discarded squares, relative to the norm at the start."""
        return math.sqrt(self._discarded)

    def basis(self, matrix: Tensor) -> Tensor:
        """Return the orthonormal columns to keep, given the state as a matrix across one bond."""
        (rows, columns), vectors = matrix.shape, None
        is_wide = rows <= columns
        # The Gram matrix is twice as fast, but blind to small values: the last bond is the guide.
        if self._gram_would_do and rows * columns >= _MIN_GRAM_SIZE:
            try:
                gram = matrix.mm(matrix.mH) if is_wide else matrix.mH.mm(matrix)
                squares, vectors = torch.linalg.eigh(gram)
            except torch.linalg.LinAlgError:
                pass
            else:
                rank, share = self._choose(squares.tolist())
        if vectors is None or not self._gram_would_do:
            vectors, values = svd(matrix)
            rank, share = self._choose([value * value for value in reversed(values.tolist())])
            vectors = vectors[:, :rank]
        else:
            vectors = vectors[:, -rank:]
            vectors = vectors if is_wide else torch.linalg.qr(matrix @ vectors).Q
        self._discarded += share * (1 - self._discarded)
        self._num_bonds -= 1
        return vectors

    def _choose(self, squares: list[float]) -> tuple[int, float]:
        """Return the rank and the share discarded, given squared singular values that ascend."""
        tails = [0.0, *itertools.accumulate(squares)]
        if not tails[-1] > 0:
            self._gram_would_do = False
            return 1, 0.0
        count, total = len(squares), tails[-1]
        noise = max(self._epsilon**2, count * _SWEEP_NOISE**2) * total
        # What earlier bonds left of the tolerance is shared among the rest.
        allowed = (min(self.tol, 1) ** 2 - self._discarded) / max(1, self._num_bonds)
        allowed = max(noise, allowed * total)
        dropped = max(0, count - (self.max_rank or count))
        while dropped < count - 1 and tails[dropped + 1] <= allowed:
            dropped += 1
        self._gram_would_do = tails[max(1, dropped)] > _RESOLVED * total
        return count - dropped, tails[dropped] / total if tails[dropped] > noise else 0.0
