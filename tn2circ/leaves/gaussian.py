"""Gaussian densities."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tn2circ.arrays import ArrayLike, check_axes
from tn2circ.layers import Array
from tn2circ.leaves.base import ContinuousLeaf, Curve, Family, Integrand, Leaf, Start, outer
from tn2circ.leaves.basis import as_domain
from tn2circ.scaled.floats import add_at_

LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)
_FAR, _MAX_DEVIATIONS = 1e100, 8.3  # no float64 level lies further out
_MAX_SQUARES = 2.0**24  # their rounding in float64 is still far below that of 1 in float32


class NormalProduct(Integrand):
    is_log = True

    def at(self, x: Tensor) -> Tensor:
        pairs = zip(self.parameters[::2], self.parameters[1::2], strict=True)
        return outer([log_normal(x, mean, std) for mean, std in pairs], is_log=True)

    def log_products(self, x: Tensor, count: int) -> Tensor | None:
        # Expanded, the squares are one matrix product. They cancel, so it is in double precision,
        # and only for a model in single precision whose means are not too many stds apart.
        if len(self.families) > 1 or self.dtype.to_real() != torch.float32 or not x.is_cpu:
            return None
        mean, std = (p[:, 0].double().unflatten(0, (-1, count)) for p in self.parameters)
        centre, precision = mean.detach().mean(2, keepdim=True), std.pow(-2).expand_as(mean)
        slope = (mean - centre) * precision  # (fold, variable, unit)
        squares = (slope * (mean - centre)).sum(1, keepdim=True)
        if not squares.max() < _MAX_SQUARES:
            return None
        offset = (precision.log().sum(1, keepdim=True) - squares) / 2 - count * LOG_SQRT_2PI
        points = (x[..., 0].double().unflatten(0, (-1, count)) - centre).clamp(-_FAR, _FAR).mT
        powers = torch.cat([points, points.square()], 2)
        return offset.baddbmm(powers, torch.cat([slope, precision / -2], 1)).to(x.dtype)

    def integral(self, *ends: Tensor) -> Tensor:
        log_mass, mean, std = self.normals
        return log_mass + _log_interval(mean, std, *ends) if ends else log_mass

    def moments(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        _, mean, std = self.normals
        return mean, torch.ones_like(mean), torch.zeros_like(mean), std.square()

    def quantiles(self, units: Tensor, levels: Tensor) -> Tensor:
        _, mean, std = (part[0, 0, units] for part in self.normals)
        return mean + std * torch.special.ndtri(levels)

    def curve(self, weights: Tensor) -> Curve:
        mean, std, places = self._distinct
        weights = add_at_(weights.new_zeros(len(weights), len(mean)), places, weights, 1)
        mass, slopes = weights.sum(1), 1 / (std * math.sqrt(2))
        low = (mean - _MAX_DEVIATIONS * std).where(weights != 0, math.inf).amin(1)
        high = (mean + _MAX_DEVIATIONS * std).where(weights != 0, -math.inf).amax(1)

        def guess(levels: Tensor) -> Tensor:
            centre = weights @ mean / mass
            spread = (weights * (std.square() + (mean - centre[:, None]).square())).sum(1) / mass
            return centre + spread.abs().sqrt() * torch.special.ndtri(levels)

        def at(rows: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
            own, z = weights[rows], (mean - x[:, None]).mul_(slopes)
            cdf = torch.linalg.vecdot(own, z.erfc()) / 2
            return cdf, z.square_().neg_().exp_().mul_(own) @ slopes / math.sqrt(math.pi)

        return Curve(mass, weights.abs().sum(1), low, high, guess, at)

    @functools.cached_property
    def normals(self) -> tuple[Tensor, Tensor, Tensor]:
        """Each unit as a multiple of one density: the log of that factor, its mean and its std."""
        # A product of two densities is a density, times N(mean - mean' | 0, std^2 + std'^2).
        mean, std = torch.broadcast_tensors(self.parameters[0], self.parameters[1].abs())
        log_mass = torch.zeros_like(mean)
        for parameters in zip(self.parameters[2::2], self.parameters[3::2], strict=True):
            other_mean, other_std = (p[:, :, None] for p in torch.broadcast_tensors(*parameters))
            log_mass, mean, std = (part[..., None] for part in (log_mass, mean, std))
            joint_std = torch.hypot(std, other_std)
            log_mass = (log_mass + log_normal(mean, other_mean, joint_std)).flatten(2)
            mean = (mean + (other_mean - mean) * (std / joint_std).square()).flatten(2)
            std = (std * (other_std.abs() / joint_std)).flatten(2)
        return log_mass, mean, std

    @functools.cached_property
    def _distinct(self) -> tuple[Tensor, Tensor, Tensor]:
        """The means and stds, with those of a square's equal pairs once, and each unit's place."""
        _, mean, std = (part[0, 0] for part in self.normals)
        units = torch.arange(len(mean), device=mean.device)
        if len(self.families) > 1 and all(
            map(torch.equal, self.parameters[:2], self.parameters[2:])
        ):
            units = units.view(*[self.families[0].num_units] * 2, -1)
            units = units.minimum(units.transpose(0, 1)).flatten()
        kept, places = units.unique(return_inverse=True)
        return mean[kept], std[kept], places


@dataclass(frozen=True)
class Normals(Family):
    name = "Gaussian"
    num_parameters = 2
    integrand = NormalProduct

    def leaf(self, variable: int, arrays: Sequence[Tensor]) -> Leaf:
        mean, std = arrays
        return Gaussian(variable, mean, std.abs() if (std < 0).any() else std)  # a copy is untied


class Gaussian(ContinuousLeaf, name="gaussian"):
    """Normal densities with `mean` and `std` of shape (unit,).

    A single `std` is one parameter that all units share. It is read through
    `abs`, so that no optimiser can make it invalid.
    """

    def __init__(self, variable: int, mean: ArrayLike, std: ArrayLike) -> None:
        means = Array.of(mean, f"The mean of variable {variable}")
        stds = Array.of(std, f"The std of variable {variable}")
        check_axes(means.values, means.name, "unit")
        if stds.values.shape not in ((), (1,), means.values.shape):
            raise ValueError(
                f"{stds.name} has shape {tuple(stds.values.shape)}, but there are "
                f"{len(means.values)} means. Give one std per unit, or one for all."
            )
        if means.values.is_complex() or stds.values.is_complex():
            raise TypeError(
                f"The Gaussian of variable {variable} has a complex mean or std. "
                "Keep them real, and put phases in the weights above."
            )
        if (stds.values <= 0).any():
            raise ValueError(f"{stds.name} holds {stds.values.min().item()}. Make it positive.")
        if isinstance(std, int | float):
            stds = stds._replace(values=stds.values.to(means.values.dtype))
        self.family, self.parameters = Normals(len(means.values)), (means, stds)
        super().__init__(variable, len(means.values))

    @classmethod
    def random(cls, variable: int, start: Start) -> tuple[Leaf, None, None]:
        low, high = as_domain((-2, 2) if start.domain is None else start.domain, variable)
        means = low + (high - low) * start.spread(start.num_states or start.num_units)
        return cls(variable, means, torch.full_like(means, (high - low) / 3)), None, None


def log_normal(x: Tensor, mean: Tensor, std: Tensor) -> Tensor:
    distance = (x - mean).div_(std)
    return torch.addcmul(-std.abs().log() - LOG_SQRT_2PI, distance, distance, value=-0.5)


def _log_interval(mean: Tensor, std: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Return the log probability of an interval, also far out in a tail."""
    low, high = (end.double().clamp(-_FAR, _FAR) for end in (low, high))
    a, b = (low - mean) / std, (high - mean) / std
    # Mirrored into the lower tail, both ends' probabilities keep their digits.
    is_upper, width = a + b > 0, (high - low) / std
    near, far = torch.where(is_upper, -a, b), torch.where(is_upper, -b, a)
    is_narrow = width * (1 + near.abs()) < 1e-5
    # Each unused branch gets a harmless value, or its gradient would be NaN.
    log_near, log_far = _log_cdf(near), _log_cdf(far)
    wide = log_near + (-(log_far - log_near).masked_fill(is_narrow, -1).expm1()).log()
    narrow = width.masked_fill(width == 0, 1).log() - (a + b).square() / 8 - LOG_SQRT_2PI
    return narrow.where(is_narrow, wide).masked_fill(width == 0, -math.inf)


def _log_cdf(z: Tensor) -> Tensor:
    """Return `log_ndtr(z)`, with a gradient that stays finite far out in the tails."""
    lower, upper = z.clamp(max=0) / -math.sqrt(2), z.clamp(0, 40) / math.sqrt(2)
    below = (torch.special.erfcx(lower) / 2).log() - lower.square()
    return below.where(z < 0, (-upper.erfc() / 2).log1p())
