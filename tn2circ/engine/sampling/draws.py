"""Random draws from a caller's generator."""

import torch
from torch import Tensor

from tn2circ.arrays import device_of


def uniform(count: int, device: torch.device, generator: torch.Generator | None) -> Tensor:
    """Return float64 draws from [0, 1) on `device`, wherever the generator is."""
    source = device_of(generator) or device
    draws = torch.rand(count, dtype=torch.float64, device=source, generator=generator)
    return draws.to(device, non_blocking=draws.is_cpu)  # a copy to the host must be waited for


def seed_from(generator: torch.Generator | None) -> int:
    """Return a seed for the kernels' own random numbers."""
    return int(uniform(1, torch.device("cpu"), generator).item() * 2**53)


def categorical(masses: Tensor, generator: torch.Generator | None) -> Tensor:
    """Draw an index on the last axis of `masses`, never one of mass 0."""
    levels = uniform(masses[..., 0].numel(), masses.device, generator)
    return quantile(masses, levels.view(masses.shape[:-1]))


def quantile(masses: Tensor, levels: Tensor) -> Tensor:
    """Return the index on the last axis at which the share of the mass passes each level."""
    cumulative = masses.cumsum(-1, dtype=torch.float64)
    return (cumulative[..., :-1] <= levels[..., None] * cumulative[..., -1:]).sum(-1)
