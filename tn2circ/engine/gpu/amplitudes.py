"""A chain's outputs at rows of states, and their gradient."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from tn2circ.engine.gpu import tiles
from tn2circ.engine.gpu.cores import PaddedChain, Scaled, Watch
from tn2circ.engine.gpu.spans import Level, Spans, bonds, walk
from tn2circ.limits import chunks
from tn2circ.scaled import UnitScaled
from tn2circ.scaled.per_unit import finite

T = TypeVar("T")

_MAX_ROWS = 2**20
_FAR = 2**40  # an adjoint beyond this exponent overflows or vanishes anyway


def values(chain: PaddedChain, x: Tensor) -> UnitScaled | None:
    """Return the chain's outputs, as (row, output)."""

    def solve(dtype: torch.dtype, watch: Watch) -> UnitScaled:
        parts = []
        for rows in chunks(len(x), 32 * sum(chain.cores.shape[:2]), _MAX_ROWS):
            top = _levels(chain, x[rows], dtype, watch)[-1]
            for trail, exponents in walk(top, _one(top), watch):
                outputs, exponent = trail[-1, :, : chain.num_outputs], exponents[-1, :, None]
            if chain.is_complex:
                outputs = torch.complex(outputs[:, ::2], outputs[:, 1::2])
            parts.append(UnitScaled.of(outputs, exponent))
        return UnitScaled.cat(parts)

    return _in_tiers(chain, solve)


def value_gradient(chain: PaddedChain, x: Tensor, adjoint: UnitScaled) -> Tensor | None:
    """Return the gradient of the flat cores, given the adjoint of `values`."""
    num_sites, rank, num_states, _ = chain.cores.shape
    top = finite(adjoint.exponent.amax(1, keepdim=True))
    seeds, exponents = adjoint.relative_to(top), top[:, 0].clamp(-_FAR, _FAR).long()
    if chain.is_complex:
        seeds = torch.view_as_real(seeds.to(torch.complex128).resolve_conj()).flatten(1)
    seeds = torch.nn.functional.pad(seeds, (0, rank - chain.num_outputs))

    def solve(dtype: torch.dtype, watch: Watch) -> Tensor:
        watch.extremes.append(finite(adjoint.exponent - top).min())
        watch.add(seeds)
        gradient = seeds.new_zeros(num_sites, num_states, rank, rank, dtype=dtype)
        for rows in chunks(len(x), num_sites * (8 * rank * dtype.itemsize + 64), _MAX_ROWS):
            levels = _levels(chain, x[rows], dtype, watch)
            left = bonds(levels, _one(levels[0]), watch)
            end = Scaled(seeds[rows].to(dtype), exponents[rows])
            mirror = bonds([level.mirrored() for level in levels], end, watch)
            right = Scaled(*(tensor.flip(0) for tensor in mirror))
            factors = (left.exponents + right.exponents).to(dtype).exp2()
            factors = factors.where(left.values.any(2) & right.values.any(2), 0)
            lefts = left.values * factors[..., None]
            tiles.add_outer_products(gradient, levels[0].codes, lefts, right.values)
        watch.require(gradient.isfinite().all())
        return gradient

    gradient = _in_tiers(chain, solve)
    return None if gradient is None else chain.unpad(gradient.transpose(1, 2))


def _in_tiers(chain: PaddedChain, solve: Callable[[torch.dtype, Watch], T]) -> T | None:
    """Return a sound result in the cores' precision, or else in double precision."""
    for dtype in dict.fromkeys([chain.cores.dtype, torch.float64]):
        result = solve(dtype, watch := Watch(dtype))
        if watch.is_sound():
            return result
    return None


def _levels(chain: PaddedChain, x: Tensor, dtype: torch.dtype, watch: Watch) -> list[Level]:
    states = x.new_zeros(len(chain.cores), len(x), dtype=torch.long)
    states[chain.sites] = x.T[chain.columns].long()
    spans = chain.memo(dtype, lambda: Spans(chain.cores.transpose(1, 2).to(dtype)))
    return spans.levels(states, watch)


def _one(level: Level) -> Scaled:
    """Return the number 1 as each row's first vector."""
    vectors = level.tables.new_zeros(level.codes.shape[1], level.tables.shape[2])
    vectors[:, 0] = 1
    return Scaled(vectors, torch.zeros_like(level.codes[0]))
