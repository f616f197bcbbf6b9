"""Products of bases: their values, integrals and CDFs.

Between its breakpoints each function is a polynomial, or equal to one to rounding. So Gauss
quadrature integrates any product of them exactly, whatever their families and domains.
"""

import functools
import math
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tn2circ.arrays import upload
from tn2circ.leaves.base import Curve, Integrand, outer
from tn2circ.limits import check_size, chunks

_MAX_POINTS = 2**13  # at which densities are summed at once


class BasisProduct(Integrand):
    """It works in the coordinate t, which runs from 0 to 1 over the first family's domain."""

    is_log = False

    @staticmethod
    def standardise(families: tuple[Any, ...]) -> tuple[tuple[Any, ...], tuple[float, ...]]:
        low, high = families[0].domain
        moved = [tuple([(end - low) / (high - low) for end in f.domain]) for f in families]
        standard = [replace(f, domain=d) for f, d in zip(families, moved, strict=True)]
        return tuple(standard), (low, high)

    def at(self, x: Tensor) -> Tensor:
        x, (low, high) = x.double(), self.constants.split(1, 2)
        # An end of the domain is still inside it after rounding to the model's dtype.
        nearest = x.detach().clamp(low, high)
        is_at_end = (x - nearest).abs() <= torch.finfo(self.dtype).eps / 2 * nearest.abs()
        x = x + (nearest - x.detach()).where(is_at_end, 0)
        return outer(self._values(((x - low) / (high - low))[..., 0]))

    def integral(self, *ends: Tensor) -> Tensor:
        low, high = self.constants.split(1, 2)
        edges = self._edges
        if not ends:
            return self._integrate(*self._nodes(edges[:-1], edges.diff())) * (high - low)
        # Lengths are taken in x, where a narrow interval has its digits.
        edges = torch.lerp(low, high, edges)
        starts, stops = (end.double().clamp(edges[..., :-1], edges[..., 1:]) for end in ends)
        t, weights = self._nodes((starts - low) / (high - low), (stops - starts) / (high - low))
        parts = chunks(t.shape[1], t[:, 0].nbytes * self._width)
        return torch.cat([self._integrate(t[:, k], weights[:, k]) for k in parts], 1) * (high - low)

    def moments(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        low, high = self.constants.split(1, 2)
        t, weights = self._nodes(self._edges[:-1], self._edges.diff())
        zeroth, first, second = (
            self._integrate(t, weights * (t - 0.5) ** k) * (high - low) ** (k + 1) for k in range(3)
        )
        return (low + high) / 2, zeroth, first, second

    def curve(self, weights: Tensor) -> Curve:
        (low, high), (units, integrals, values, to_series) = self.constants[0, 0], self._pieces
        if units.shape[1] == weights.shape[1]:
            masses = weights @ integrals.T
        else:
            masses = (weights[:, units] * integrals).sum(2)
        edges, masses = torch.lerp(low, high, self._edges), masses * (high - low)
        widths, after = edges.diff(), masses.cumsum(1)
        # Each row keeps the Chebyshev series, of its CDF and its density, on its latest piece.
        series = weights.new_empty(len(weights), 2, to_series.shape[1] // 2)
        latest = weights.new_full((len(weights),), -1, dtype=torch.long)
        orders = torch.arange(series.shape[2], device=edges.device)

        def guess(levels: Tensor) -> Tensor:
            target = (levels * after[:, -1])[:, None]
            piece = (after[:, :-1] <= target).sum(1, keepdim=True)
            share = ((after.gather(1, piece) - target) / masses.gather(1, piece)).nan_to_num()
            return (edges[piece + 1] - share.clamp(0, 1) * widths[piece])[:, 0]

        def at(rows: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
            piece = torch.bucketize(x, edges[1:-1])
            for moved in (
                (latest[rows] != piece).nonzero()[:, 0].split(_MAX_POINTS // len(orders) + 1)
            ):
                local = weights[rows[moved, None], units[piece[moved]]]
                densities = _weigh(local, [own[piece[moved]] for own in values])
                series[rows[moved]] = (densities @ to_series).unflatten(1, (2, -1))
            latest[rows] = piece
            angle = (2 * (x - edges[piece]) / widths[piece] - 1).nan_to_num().clamp(-1, 1).acos()
            cdf, density = (series[rows] * (angle[:, None, None] * orders).cos()).sum(2).T
            before = after[rows, piece] - masses[rows, piece]
            return before + cdf * widths[piece], density * ((edges[0] <= x) & (x <= edges[-1]))

        is_used = masses != 0
        first = edges[:-1].where(is_used, math.inf).amin(1)
        last = edges[1:].where(is_used, -math.inf).amax(1)
        return Curve(after[:, -1], masses.abs().sum(1), first, last, guess, at)

    @property
    def _degree(self) -> int:
        return sum(family.degree for family in self.families)

    @property
    def _width(self) -> int:
        """Return about how many numbers are held for each point."""
        sizes = [family.num_units for family in self.families]
        return 4 * (sum(sizes) + math.prod(sizes[:-1]))

    @property
    def _edges(self) -> Tensor:
        return _constants(_breakpoints, self.families, self.constants.device)[0]

    @functools.cached_property
    def _pieces(self) -> tuple[Tensor, Tensor, list[Tensor], Tensor]:
        """Each piece's non-zero units, their integrals, and their factors' values at some points.

        The last is the map from values at those points to series.
        """
        starts, lengths = self._edges[:-1, None], self._edges.diff()[:, None]
        points, to_series = _constants(_chebyshev, self._degree, starts.device)
        t, weights = self._nodes(starts, lengths)
        both = torch.cat([starts + lengths * points, t], 1)
        units, factors = torch.zeros_like(starts, dtype=torch.long), []
        for values in self._values(both):
            is_used = values.any(1)
            own = is_used.byte().argsort(dim=1, descending=True, stable=True)
            own = own[:, : max(1, int(is_used.sum(1).max()))].sort().values
            units = (units[..., None] * values.shape[2] + own[:, None]).flatten(1)
            factors.append(values.take_along_dim(own[:, None], 2))
        check_size("Drawing from these leaves", units.shape, 64, "Use fewer.")
        integrals = _weighted_sums(weights, [own[:, len(points) :] for own in factors])
        return units, integrals, [own[:, : len(points)] for own in factors], to_series

    def _values(self, t: Tensor) -> list[Tensor]:
        known = {}
        for family in set(self.families):
            low, high = family.domain
            values = family.values(((t - low) / (high - low)).clamp(0, 1))
            known[family] = values * ((low <= t) & (t <= high))[..., None]
        return [known[family] for family in self.families]

    def _nodes(self, starts: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Return Gauss nodes and weights for pieces (..., piece), enough for a second moment."""
        nodes, weights = _constants(_gauss, self._degree // 2 + 2, starts.device)
        starts, lengths = starts[..., None], lengths[..., None]
        return (starts + lengths * nodes).flatten(-2), (lengths * weights).flatten(-2)

    def _integrate(self, t: Tensor, weights: Tensor) -> Tensor:
        check_size("The integral of these leaves", [t.shape[-1], self._width], 8, "Use fewer.")
        return _weighted_sums(weights, self._values(t))


def _weighted_sums(weights: Tensor, values: list[Tensor]) -> Tensor:
    """Return (..., unit) sums over points, given each factor's (..., point, unit) values."""
    return (outer([weights[..., None], *values[:-1]]).mT @ values[-1]).flatten(-2)


def _weigh(weights: Tensor, values: list[Tensor]) -> Tensor:
    """Return (row, point) sums, given each factor's (row, point, unit) values."""
    total = values[-1] @ weights.unflatten(1, (-1, values[-1].shape[2])).mT
    for own in values[-2::-1]:
        total = (total.unflatten(2, (-1, own.shape[2])) * own[:, :, None]).sum(3)
    return total[..., 0]


@functools.cache  # for good: a CUDA graph reads them in place, and cannot upload them
def _constants(make: Callable[[Any], Any], key: Hashable, device: torch.device) -> list[Tensor]:
    with torch.inference_mode(False):
        return [upload(array, device, torch.float64) for array in make(key)]


def _breakpoints(families: tuple[Any, ...]) -> list[np.ndarray]:
    """Return the ends of the pieces on which all families are smooth and inside their domains."""
    low = max(family.domain[0] for family in families)
    high = max(low, min(family.domain[1] for family in families))
    breaks = np.concatenate(
        [np.linspace(f.domain[0], f.domain[1], f.num_pieces + 1) for f in families]
    )
    return [np.r_[low, np.unique(breaks[(low < breaks) & (breaks < high)]), high]]


def _gauss(count: int) -> tuple[np.ndarray, np.ndarray]:
    check_size("The quadrature of these leaves", [count, count], 32, "Use a lower degree.")
    nodes, weights = np.polynomial.legendre.leggauss(count)
    return (nodes + 1) / 2, weights / 2


def _chebyshev(degree: int) -> tuple[np.ndarray, np.ndarray]:
    """Return points in (0, 1), and the map from values there to series of integral and value."""
    check_size("Drawing from these leaves", [degree, degree], 64, "Use a lower degree.")
    chebyshev = np.polynomial.chebyshev
    points = chebyshev.chebpts1(degree + 1)
    series = np.linalg.inv(chebyshev.chebvander(points, degree))
    integral = chebyshev.chebint(series, lbnd=-1, scl=0.5)
    return (points + 1) / 2, np.vstack([integral, series, 0 * points]).T
