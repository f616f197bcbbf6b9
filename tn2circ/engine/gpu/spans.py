"""Vectors carried along a chain whose sites have been multiplied in pairs, level by level.

While a span has fewer joint states than there are rows, its products form a table for all rows.
Above that each row has its own, which for few rows goes on to logarithmic depth.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from tn2circ.engine.gpu import tiles
from tn2circ.engine.gpu.cores import Scaled, Watch, fused, rescale
from tn2circ.engine.gpu.tiles import take
from tn2circ.limits import budget

# Costs are in launches. These are estimates, from an H100's data sheet, of what takes as long.
_BYTES, _CACHED_BYTES, _MULTIPLY_ADDS, _ENTRIES_IN_ONE_BLOCK = 2**24, 2**25, 2**27, 2**14
_STEP, _FUSED_STEP, _LEVEL = 3, 0.15, 16
_LEVEL_COPIES = 6  # of its matrices, while a level is made


class Level(NamedTuple):
    """Matrices (span, code, left, right), their exponents, and which one each row takes."""

    tables: Tensor
    exponents: Tensor
    codes: Tensor

    def mirrored(self) -> "Level":
        return Level(self.tables.flip(0).mT, self.exponents.flip(0), self.codes.flip(0))


class Spans:
    """The matrices (site, state, left, right) of a chain, and the tables made of them so far."""

    def __init__(self, matrices: Tensor) -> None:
        watch, (tables, exponents) = Watch(matrices.dtype), rescale(matrices.contiguous(), 2)
        watch.add(tables)
        watch.require(tables.count_nonzero() == matrices.count_nonzero())
        self._shared = {0: (Scaled(tables, exponents.long()), watch.extremes)}

    def levels(self, codes: Tensor, watch: Watch) -> list[Level]:
        """Return the levels that pay for (site, row) states, starting with the sites."""
        matrices, extremes = self._shared[0]
        levels, num_rows = [Level(*matrices, codes)], codes.shape[1]
        depth = _best_depth(matrices.values, num_rows)
        watch.extremes += extremes
        while len(levels) <= depth and (num_codes := matrices.values.shape[1]) ** 2 <= num_rows:
            if len(levels) not in self._shared:
                own = Watch(matrices.values.dtype)
                self._shared[len(levels)] = _pair(matrices, own, is_outer=True), own.extremes
            matrices, extremes = self._shared[len(levels)]
            watch.extremes += extremes
            levels.append(Level(*matrices, codes := codes[1::2].add(codes[::2], alpha=num_codes)))
        if len(levels) <= depth:
            matrices = Scaled(*(take(tensor, codes) for tensor in matrices))
            rows = torch.arange(num_rows, device=codes.device)
        while len(levels) <= depth:
            matrices = _pair(matrices, watch, is_outer=False)
            levels.append(Level(*matrices, rows.expand_as(matrices.exponents)))
        return levels


def walk(level: Level, start: Scaled, watch: Watch) -> Iterator[Scaled]:
    """Yield the rows' vectors after each span, (span, row, unit), some spans at a time."""
    tables, exponents, codes = level
    kernels = fused(tables)
    plain_cost, fused_cost = _step_costs(tables, tables.shape[1], codes.shape[1])
    steps = kernels.walk if kernels and fused_cost < plain_cost else tiles.walk
    for part in tiles.segments(tables, codes):
        trail, shifts = steps(tables[part], codes[part], start.values)
        watch.add(trail)
        totals = (exponents[part].gather(1, codes[part]) + shifts).cumsum(0) + start.exponents
        yield Scaled(trail, totals)
        start = Scaled(trail[-1], totals[-1])


def bonds(levels: list[Level], start: Scaled, watch: Watch) -> Scaled:
    """Return the rows' vectors before each site, (site, row, unit), rescaled."""
    parts = [(start.values[None], start.exponents[None]), *walk(levels[-1], start, watch)]
    known = Scaled(*(torch.cat(own)[:-1] for own in zip(*parts, strict=True))).rescaled()
    for level in reversed(levels[:-1]):
        tables, exponents, codes = (tensor[::2] for tensor in level)
        watch.add(middles := tiles.multiply(tables, codes, known.values))
        middle = Scaled(middles, known.exponents + exponents.gather(1, codes))
        known = known.interleave(middle.rescaled())
    return known


def _pair(matrices: Scaled, watch: Watch, is_outer: bool) -> Scaled:
    """Multiply each even span's matrices by all of the next one's, or each by its partner."""
    (a, b), (first, second) = ((tensor[::2], tensor[1::2]) for tensor in matrices)
    if is_outer:
        products = torch.einsum("nslk,ntkr->nstlr", a, b).flatten(1, 2)
        exponents = (first[..., None] + second[:, None]).flatten(1)
    else:
        products, exponents = a @ b, first + second
    watch.add(products)
    return Scaled(products, exponents).rescaled()


def _best_depth(tables: Tensor, num_rows: int) -> int:
    """Return how many levels make the least cost, of those that fit the budget."""
    num_spans, num_codes, rank, _ = tables.shape
    costs, building = [], 0.0
    while True:
        plain_cost, fused_cost = _step_costs(tables, num_codes, num_rows)
        step = min(plain_cost, fused_cost) if fused(tables) else plain_cost
        costs.append(building + num_spans * step)
        num_codes = min(num_codes**2, num_rows)
        size = _LEVEL_COPIES * (count := num_spans // 2 * num_codes) * rank**2 * tables.itemsize
        if num_spans % 2 or size > budget():
            return costs.index(min(costs))
        building += _LEVEL + 2 * size / _BYTES + count * rank**3 / _MULTIPLY_ADDS
        num_spans //= 2


def _step_costs(tables: Tensor, num_codes: int, num_rows: int) -> tuple[float, float]:
    """Return the cost of walking a span in torch, and in the kernel."""
    rank, itemsize, work = tables.shape[2], tables.itemsize, num_rows * tables.shape[2] ** 2
    traffic = tiles.span_bytes(num_rows, num_codes, rank, itemsize)
    return (
        _STEP + 1.5 * traffic / _BYTES + work / _MULTIPLY_ADDS,
        _FUSED_STEP + rank**2 / _ENTRIES_IN_ONE_BLOCK + work * itemsize / _CACHED_BYTES,
    )
