"""Random draws from a caller's generator."""

import torch
from torch import Tensor

from tn2circ.arrays import device_of


def uniform(count: int, device: torch.device, generator: torch.Generator | None) -> Tensor:
    """Return float64 draws from [0, 1) on `device`, wherever the generator is."""
    source = device_of(generator) or device
    return torch.rand(count, dtype=torch.float64, device=source, generator=generator).to(device)


def seed_from(generator: torch.Generator | None) -> int:
    """Return a seed for the kernels' own random numbers."""
    return int(uniform(1, torch.device("cpu"), generator).item() * 2**53)


def categorical(masses: Tensor, generator: torch.Generator | None) -> Tensor:
    """Draw an index on the last axis of `masses`, never one of mass 0."""
    cumulative = masses.cumsum(-1, dtype=torch.float64)
    draws = uniform(masses[..., 0].numel(), masses.device, generator).view(*masses.shape[:-1], 1)
    return (cumulative[..., :-1] <= draws * cumulative[..., -1:]).sum(-1)
