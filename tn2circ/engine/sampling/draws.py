"""Random draws from a caller's generator."""

import torch
from torch import Tensor


def uniform(count: int, device: torch.device, generator: torch.Generator | None) -> Tensor:
    """Return float64 draws from [0, 1) on `device`, wherever the generator is."""
    source = generator.device if generator else device
    return torch.rand(count, dtype=torch.float64, device=source, generator=generator).to(device)


def categorical(masses: Tensor, generator: torch.Generator | None) -> Tensor:
    """Draw a column for each row of `masses`, never one of mass 0."""
    cumulative = masses.cumsum(1, dtype=torch.float64)
    threshold = uniform(len(masses), masses.device, generator)[:, None] * cumulative[:, -1:]
    return (cumulative[:, :-1] <= threshold).sum(1)
