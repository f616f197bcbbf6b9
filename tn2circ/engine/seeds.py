"""The gradients of the few formulas that torch itself differentiates."""

from collections.abc import Sequence

import torch
from torch import Tensor


@torch.enable_grad()
def pull_back(values: Tensor, inputs: Sequence[Tensor], seeds: Tensor) -> Sequence[Tensor]:
    """Return the gradient of each input, given that of the values, or what broadcasts to it."""
    seeds = seeds.to(values.dtype)
    if values.is_complex():  # a complex product would turn an infinite seed into NaN
        values, seeds = (torch.view_as_real(t.resolve_conj()) for t in (values, seeds))
    # Given the seeds themselves, torch would take half a second to import sympy.
    return torch.autograd.grad((values * seeds).sum(), inputs, materialize_grads=True)
