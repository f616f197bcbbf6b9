"""A squared chain under each row's own mask, by a walk of its Gram matrix in double precision.

`repeats` says, for each of the chain's `sites`, how many states belong to one of its variable.
"""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from tn2circ.arrays import upload
from tn2circ.engine.gpu.cores import PaddedChain, Scaled, Watch, rescale
from tn2circ.engine.gpu.norms import SITES_PER_RESCALING
from tn2circ.engine.sampling.draws import quantile, uniform
from tn2circ.limits import chunks
from tn2circ.scaled import UnitScaled
from tn2circ.scaled.floats import ldexp
from tn2circ.scaled.per_unit import finite


class Masked:
    """One job on the rows `x`, in which NaN marks a missing state."""

    def __init__(self, chain: PaddedChain, x: Tensor, repeats: np.ndarray) -> None:
        self._chain, self._x, self._watch = chain, x, Watch(torch.float64)
        self._cores, self._shifts = (tensor[: chain.num_sites] for tensor in chain.wide)
        count, rank, states, _ = self._cores.shape
        self._owners = upload(np.arange(states) // repeats[:, None], x.device)
        self._least = chain.memo(Masked, self._least_square)
        self._site_bytes = 8 * (2 * states + 6) * rank**2  # for each row
        # Between two passes, only the Gram matrices at the ends of some runs of sites are kept.
        self._row_bytes = self._site_bytes * math.isqrt(count) + 32 * count * states

    def masses(self) -> UnitScaled | None:
        """Return each row's sum of |output|^2, as (row, 1)."""
        parts = []
        for _, allowed in self._chunks():
            grams = self._start(allowed)
            for part in self._runs(allowed):
                grams = _last(self._walk(self._cores[part], allowed[part], grams))
            traces = grams.values.diagonal(0, 1, 2).sum(1)
            parts.append(UnitScaled.of(traces, grams.exponents + 2 * self._shifts.sum())[:, None])
        return UnitScaled.cat(parts) if self._watch.is_sound() else None

    def gradient(self, adjoint: UnitScaled) -> Tensor | None:
        """Return the gradient of the flat cores, given the adjoint of `masses`."""
        gradient = torch.zeros_like(self._cores)
        for _, part, slopes, factors in self._slopes(adjoint, -self._shifts):
            gradient[part] += 2 * slopes.mul_(factors[:, :, None, :, None]).sum(1)
        self._watch.require(gradient.isfinite().all())
        return self._chain.unpad(gradient) if self._watch.is_sound() else None

    def posteriors(self, inverse_mass: UnitScaled, probabilities: Tensor) -> bool:
        """Add to `probabilities`, (row, variable, state), and return whether it could."""
        shares = self._cores.new_empty(len(self._cores), len(self._x), self._cores.shape[2])
        for rows, part, slopes, factors in self._slopes(inverse_mass, 0 * self._shifts):
            shares[part, rows] = slopes.mul_(self._cores[part, None]).sum((2, 4)) * factors
        self._watch.require(shares.isfinite().all())
        if is_sound := self._watch.is_sound():
            index = self._chain.columns[:, None], self._owners.clamp(max=probabilities.shape[2] - 1)
            probabilities.permute(1, 2, 0).index_put_(index, shares[self._chain.sites].mT, True)
        return is_sound

    def draw(self, samples: Tensor, generator: torch.Generator | None) -> bool:
        """Fill (draw, row, variable) and return True, unless some row may have no mass."""
        count, rank, num_states, _ = self._cores.shape
        drawn = samples.clone()
        for rows, allowed in self._chunks():
            for draws in chunks(
                len(samples), len(self._x[rows]) * 48 * (count + num_states * rank)
            ):
                shape = count, *samples[draws, rows].shape[1::-1]
                levels = uniform(math.prod(shape), samples.device, generator).view(shape)
                states = self._draw(allowed, levels)[self._chain.sites]
                states = self._owners.gather(1, states.flatten(1)).view(states.shape)
                drawn[draws, rows, self._chain.columns] = states.permute(2, 1, 0)
        if is_sound := self._watch.is_sound():
            samples.copy_(drawn)
        return is_sound

    def _draw(self, allowed: Tensor, levels: Tensor) -> Tensor:
        """Return the states at which the masses pass these levels, both (site, row, draw)."""
        (_, num_rows, num_draws), rank = levels.shape, self._cores.shape[1]
        vectors, states, tops = self._start(allowed).values[:, :1].expand(-1, num_draws, -1), [], []
        for part, right in self._rights(allowed):
            for site, gram in enumerate(right.values, part.start):
                branches = (vectors @ self._cores[site].flatten(1)).view(num_rows, -1, rank)
                masses = torch.linalg.vecdot(branches @ gram, branches).unflatten(
                    1, (num_draws, -1)
                )
                masses = masses.clamp_(min=0).mul_(allowed[site, :, None])
                states.append(quantile(masses, levels[site]))
                tops.append(masses.amax(2))
                index = states[-1][..., None, None].expand(-1, -1, 1, rank)
                vectors = branches.unflatten(1, (num_draws, -1)).gather(2, index)[:, :, 0]
                if site % SITES_PER_RESCALING == 0:
                    vectors = rescale(vectors, 1).values
        self._watch.add(largest := torch.stack(tops))
        self._watch.require(largest.all())
        return torch.stack(states)

    def _least_square(self) -> Tensor:
        sizes = self._chain.cores[: len(self._cores)].abs().log2()
        return 2 * finite(sizes - self._shifts[:, None, None, None]).min()

    def _chunks(self) -> Iterator[tuple[slice, Tensor]]:
        """Yield some rows, and 1 for each (site, row, state) that they allow."""
        for rows in chunks(len(self._x), self._row_bytes):
            values = self._x[rows].T[self._chain.columns, :, None]
            allowed = self._cores.new_ones(len(self._cores), values.shape[1], self._cores.shape[2])
            is_allowed = (values == self._owners[:, None]) | values.isnan()
            yield rows, allowed.index_copy_(0, self._chain.sites, is_allowed.double())

    def _runs(self, allowed: Tensor) -> list[slice]:
        return chunks(len(allowed), allowed.shape[1] * self._site_bytes)

    def _start(self, allowed: Tensor, is_right: bool = False) -> Scaled:
        num_rows, rank = allowed.shape[1], self._cores.shape[1]
        gram = torch.eye(rank, dtype=allowed.dtype, device=allowed.device)
        gram[rank if is_right else 1 :] = 0
        return Scaled(gram.expand(num_rows, -1, -1), allowed.new_zeros(num_rows, dtype=torch.long))

    def _walk(self, cores: Tensor, allowed: Tensor, start: Scaled) -> Scaled:
        """Return the rows' Gram matrices at both ends of these sites, and between them."""
        trail, shifts = (tensor.new_zeros(len(cores) + 1, *tensor.shape) for tensor in start)
        trail[0], shifts[0] = start.rescaled()
        for site, (core, own) in enumerate(
            zip(cores, allowed[:, :, None, :, None], strict=True), 1
        ):
            half = (trail[site - 1] @ core.flatten(1)).view(-1, *core.shape).mul_(own).flatten(1, 2)
            torch.bmm(core.flatten(0, 1).T.expand(len(half), -1, -1), half, out=trail[site])
            if site % SITES_PER_RESCALING == 0:
                trail[site], shifts[site] = rescale(trail[site], 2)
        low, high = trail.diagonal(0, 2, 3).frexp().exponent.aminmax()
        self._watch.extremes += low + self._least, high  # the smallest term of a diagonal entry
        return Scaled(trail, shifts.cumsum(0))

    def _rights(self, allowed: Tensor) -> Iterator[tuple[slice, Scaled]]:
        """Yield each run of sites from the left, and the Gram matrices after each of them."""

        def walk(part: slice, end: Scaled) -> Scaled:
            mirrored = self._cores[part].flip(0).permute(0, 3, 2, 1).contiguous()
            return self._walk(mirrored, allowed[part].flip(0), end)

        runs, ends = self._runs(allowed), [self._start(allowed, is_right=True)]
        for part in runs[:0:-1]:
            ends.append(_last(walk(part, ends[-1])))
        for part in runs:
            yield (
                part,
                Scaled(*(tensor[:-1].flip(0) for tensor in walk(part, ends.pop()))).rescaled(),
            )

    def _slopes(
        self, adjoint: UnitScaled, offsets: Tensor
    ) -> Iterator[tuple[slice, slice, Tensor, Tensor]]:
        """Yield rows, sites, each core between its Gram matrices, and its states' factors."""
        offsets = offsets + 2 * self._shifts.sum()
        for rows, allowed in self._chunks():
            grams, own = self._start(allowed), adjoint[rows, 0]
            for part, right in self._rights(allowed):
                left = self._walk(cores := self._cores[part], allowed[part], grams)
                grams, left = _last(left), Scaled(*(tensor[:-1] for tensor in left)).rescaled()
                half = left.values.flatten(1, 2).bmm(cores.flatten(2))
                slopes = half.view(*left.exponents.shape, -1, cores.shape[3]) @ right.values
                exponents = left.exponents + right.exponents + offsets[part, None] + own.exponent
                factors = ldexp(own.mantissa.real, exponents)[..., None] * allowed[part]
                yield rows, part, slopes.unflatten(2, cores.shape[1:3]), factors


def _last(trail: Scaled) -> Scaled:
    return Scaled(trail.values[-1].clone(), trail.exponents[-1].clone())
