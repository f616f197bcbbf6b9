"""Continuous leaves in the samplers: values, integrals, and the inverse of a mixture's CDF."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributions import Distribution

from tn2circ.engine.sampling.draws import uniform
from tn2circ.engine.store import Snapshot
from tn2circ.graph.nodes import Graph
from tn2circ.limits import chunks

_TINY = 2.0**-53
_MAX_STEPS = 200  # at least every other one halves the bracket


class Densities:
    """The units of some continuous leaves of one variable, side by side, in float64."""

    def __init__(self, graph: Graph, leaves: Sequence[int], snapshot: Snapshot) -> None:
        self._family, parts = graph[leaves[0]].op.family, []
        for op, inputs, _ in (graph[k] for k in leaves):
            arrays = [snapshot.stack(graph[k].op)[graph[k].index, 0].double() for k in inputs]
            count, axes = len(arrays) // len(op.widths), range(len(op.widths))
            shapes = [
                [-1 if axis == k // count else 1 for axis in axes] for k in range(len(arrays))
            ]
            parts.append(
                [a.view(s).expand(op.widths).flatten() for a, s in zip(arrays, shapes, strict=True)]
            )
        columns = [torch.cat(column) for column in zip(*parts, strict=True)]
        self._members = [columns[k : k + count] for k in range(0, len(columns), count)]

    def log_values(self, x: Tensor) -> Tensor:
        """Return (..., unit)."""
        terms = [self._family.log_values(x[..., None], member) for member in self._members]
        return sum(terms[1:], terms[0])

    def products(self, *units: Tensor | slice) -> tuple[Tensor, Distribution]:
        """Return the log integrals and distributions of the products of these units."""
        return self._family.product([[p[k] for p in m] for k in units for m in self._members])


def open_uniform(count: int, device: torch.device, generator: torch.Generator | None) -> Tensor:
    """Return draws from (0, 1), whose quantiles are finite."""
    return uniform(count, device, generator).clamp_(min=_TINY)


def invert_mixture(weights: Tensor, components: Distribution, levels: Tensor) -> Tensor:
    """Return where each row's CDF reaches its level; `weights`, (row, component), may be signed.

    Newton's method does the work, inside a bracket that bisection keeps it from leaving.
    """
    parts = chunks(len(levels), 8 * weights.shape[1], max(16, 2**17 // weights.shape[1]))
    return torch.cat([_invert(weights[part], components, levels[part]) for part in parts])


def _invert(weights: Tensor, components: Distribution, levels: Tensor) -> Tensor:
    weights = weights / weights.sum(1, keepdim=True)
    tolerance, is_used = 8 * _TINY * weights.abs().sum(1), weights != 0
    ends = components.icdf(levels.new_tensor([[_TINY], [1 - _TINY]]))
    low = ends[0].where(is_used, torch.inf).amin(1)
    high = ends[1].where(is_used, -torch.inf).amax(1)
    mean = weights @ components.mean
    variance = (weights * (components.variance + (components.mean - mean[:, None]).square())).sum(1)
    x = (mean + variance.abs().sqrt() * torch.special.ndtri(levels)).clamp(low, high)

    result = x.clone()
    rows = torch.arange(len(x), device=x.device)
    last_error = torch.full_like(x, torch.inf)
    for _ in range(_MAX_STEPS):
        error = torch.linalg.vecdot(weights, components.cdf(x[:, None])) - levels
        density = torch.linalg.vecdot(weights, components.log_prob(x[:, None]).exp_())
        low, high = low.where(error > 0, x), x.where(error > 0, high)
        newton, middle = x - error / density, (low + high) / 2
        is_good = (newton >= low) & (newton <= high) & (error.abs() < last_error / 2)
        is_done = (error.abs() <= tolerance) | (middle <= low) | (middle >= high) | (newton == x)
        result[rows] = x
        if is_done.all():
            break
        x, last_error = newton.where(is_good, middle), error.abs().where(is_good, torch.inf)
        if is_done.any():
            state = rows, x, low, high, levels, weights, tolerance, last_error
            rows, x, low, high, levels, weights, tolerance, last_error = (
                t[~is_done] for t in state
            )
    return result
