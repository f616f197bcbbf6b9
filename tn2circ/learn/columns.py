"""What each column of a table holds, and the functions of it that a model combines."""

import math
import warnings
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tn2circ.arrays import ArrayLike, as_count, as_real_rows, is_sequence
from tn2circ.leaves import Gaussian, Indicator, Leaf

_FEW_STATES, _MANY_STATES = 256, 4096
_MIN_BUMPS, _MAX_BUMPS = 3, 16
_POINTS, _ROUNDS, _PSEUDO_ROWS = 512, 10, 2.0
_TAILS = (1.5, 30.0)  # the widths of the widest bumps, in standard deviations


class Column(NamedTuple):
    """The indicators of a variable's states, or if it is continuous, Gaussian bumps."""

    size: int
    means: Tensor | None = None
    stds: Tensor | None = None

    def leaf(self, variable: int, dtype: torch.dtype, is_squared: bool = False) -> Leaf:
        if self.means is None or self.stds is None:
            return Indicator(variable, self.size)
        stds = self.stds * math.sqrt(1 + is_squared)  # squaring narrows a bump
        return Gaussian(variable, self.means.to(dtype.to_real()), stds.to(dtype.to_real()))

    def memberships(self, values: Tensor) -> Tensor:
        """Return each value's share in each function, as (row, function); 0 if it is missing."""
        if self.means is None or self.stds is None:
            return (values[:, None] == torch.arange(self.size, device=values.device)).float()
        distances = (values.double()[:, None] - self.means) / self.stds
        return (-distances.square() / 2 - self.stds.log()).softmax(1).nan_to_num().float()

    def amplitudes(self, shares: Tensor) -> Tensor:
        """Return coefficients whose function, squared, is near the mixture with these shares."""
        if self.stds is None:
            return shares.sqrt()
        # Neighbouring bumps add up before they are squared, so the wide ones only need to be there.
        heights = (shares * (self.stds / self.stds.median())).sqrt()
        heights[..., -len(_TAILS) :] /= 10
        return heights.float()

    @property
    def needs_double(self) -> bool:
        if self.means is None or self.stds is None:
            return False
        is_blurred = (self.stds < 1e-4 * self.means.abs()).any()
        return bool(is_blurred or self.stds.min() < 1e-12 or self.stds.max() > 1e12)


def read_rows(rows: ArrayLike, name: str) -> Tensor:
    """Return (row, variable) real numbers, which are finite or NaN."""
    x = as_real_rows(rows, name)
    x = x.float() if x.dtype in (torch.float16, torch.bfloat16) else x
    for row, variable in x.isinf().nonzero()[:1].tolist():
        raise ValueError(
            f"In row {row} of {name}, variable {variable} is {x[row, variable].item()}. "
            "Make it finite, or NaN if it is missing."
        )
    return x


def infer_columns(parts: list[Tensor], num_states: Any) -> list[Column]:
    """Return the columns of some rows, given one number of states or a list, with None to infer."""
    x = np.concatenate([part.numpy().T for part in parts], 1).T
    counts = list(num_states) if is_sequence(num_states) else [num_states] * x.shape[1]
    if len(counts) != x.shape[1]:
        raise ValueError(
            f"num_states has {len(counts)} entries, but there are {x.shape[1]} columns. "
            "Give one for each, or one for all."
        )
    counts = [n if n is None else as_count(n, "num_states", minimum=0) for n in counts]
    return [_infer_column(v.astype(float), n) for v, n in zip(x.T, counts, strict=True)]


def _infer_column(values: np.ndarray, num_states: int | None) -> Column:
    """Return the column of some float64 values. It is continuous if `num_states` is 0."""
    known = np.sort(values[~np.isnan(values)])
    distinct, is_asked = np.unique(known), num_states is not None
    if num_states is None and ((distinct >= 0) & (distinct == distinct.round())).all():
        count = int(distinct.max(initial=1)) + 1
        # Large whole numbers are codes if they recur and leave few gaps, and else measurements.
        is_coded = count <= min(_MANY_STATES, 2 * len(distinct), len(known) / 4)
        num_states = count if count <= _FEW_STATES or is_coded else 0
    if num_states:
        return Column(num_states)
    if not is_asked and 1 < len(distinct) <= min(16, len(known) / 8) and (distinct % 1 == 0).all():
        warnings.warn(
            f"A column with only the values {distinct.tolist()} is taken as continuous, because "
            "states count from 0. If they are categories or spins, recode them as 0, 1, 2...",
            stacklevel=2,
        )

    known = known if len(known) else np.zeros(1)
    count = min(_MAX_BUMPS, max(_MIN_BUMPS, math.isqrt(len(known)) // 3))
    # By quantiles, so that an outlier does not set the scale of all other values.
    low, centre, high = _quantiles(known, np.array([0.16, 0.5, 0.84]))
    spread = (high - low) / 2 or np.abs(known - centre).mean() or 1e-3 * (abs(centre) or 1)
    known = ((known - centre) / spread).clip(-1e100, 1e100)
    # Half by rank and half by distance, so that both peaks and tails get their bumps.
    levels = (np.arange(_POINTS) + 0.5) / _POINTS
    points = _quantiles(known, levels)
    distances = np.arcsinh(points)
    places = levels + (distances - distances[0]) / (np.ptp(distances) or 1)
    means = np.interp((np.arange(count) + 0.5) / count * places[-1], places, points)
    stds = start = np.maximum(0.6 * np.gradient(means), 0.01)
    # A few rounds of EM narrow the bumps that lie on sharp peaks.
    shares, prior = np.ones(count), _PSEUDO_ROWS / min(len(known), 16 * _POINTS)
    for _ in range(_ROUNDS):
        owned = shares / stds * np.exp(-np.square((points[:, None] - means) / stds) / 2) + 1e-300
        owned /= owned.sum(1, keepdims=True) * _POINTS
        shares = owned.sum(0) + prior
        means = (points @ owned + prior * means) / shares
        stds = np.sqrt(
            ((owned * (points[:, None] - means) ** 2).sum(0) + prior * start**2) / shares
        )
    means = centre + spread * np.append(means, [0] * len(_TAILS))
    stds = spread * np.append(stds, np.multiply(_TAILS, [1, max(1, known.std())]))
    return Column(len(means), torch.from_numpy(means), torch.from_numpy(stds))


def _quantiles(ascending: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Return `np.quantile` of sorted values, which that would partition again for each level."""
    return np.interp(levels * (len(ascending) - 1), np.arange(len(ascending)), ascending)
