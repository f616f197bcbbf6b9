"""Gaussian densities."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributions import Distribution, Normal

from tn2circ.arrays import ArrayLike, check_axes
from tn2circ.layers import Array
from tn2circ.leaves.base import ContinuousLeaf

LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)


_FAR = 1e100


class Gaussian(ContinuousLeaf):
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
        self.parameters = (means, stds)
        super().__init__(variable, len(means.values))

    @staticmethod
    def log_values(x: Tensor, parameters: Sequence[Tensor]) -> Tensor:
        mean, std = parameters
        distance = (x - mean).div_(std)
        return torch.addcmul(-std.abs().log() - LOG_SQRT_2PI, distance, distance, value=-0.5)

    @staticmethod
    def product(members: Sequence[Sequence[Tensor]]) -> tuple[Tensor, Distribution]:
        # A product of two densities is a density, times N(mean - mean' | 0, std^2 + std'^2).
        (mean, std), *others = members
        total = torch.zeros_like(mean)
        for other_mean, other_std in others:
            joint_std = torch.hypot(std, other_std)
            total = total + Gaussian.log_values(mean, (other_mean, joint_std))
            mean = mean + (other_mean - mean) * (std / joint_std).square()
            std = std * (other_std / joint_std)
        return total, Normal(mean, std.abs(), validate_args=False)

    @staticmethod
    def log_interval(product: Distribution, low: Tensor, high: Tensor) -> Tensor:
        low, high = (end.double().clamp(-_FAR, _FAR) for end in (low, high))
        a, b = ((end - product.mean) / product.stddev for end in (low, high))
        # Mirrored into the lower tail, both ends' probabilities keep their digits.
        is_upper, width = a + b > 0, (high - low) / product.stddev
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
