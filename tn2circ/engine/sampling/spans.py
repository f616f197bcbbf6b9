"""Samples of a chain of isometries in plain torch, drawing several sites' states as one."""

import math

import numpy as np
import torch
from torch import Tensor

from tn2circ.arrays import upload
from tn2circ.engine.sampling.draws import uniform
from tn2circ.limits import chunks

# In multiply-adds: the calls of a step, and for each row, a state and an entry of its branch.
_STEP, _STATE, _ENTRY = 2**20, 400, 20
_MAX_JOINED = 2**16  # entries
_MAX_STATES = 2**20  # joint states between two normalisations, which bounds how far a row shrinks
_CACHE_BYTES = 2**21


class Spans:
    """Isometries (left, state, right), joined wherever that is cheaper for about `num_rows`."""

    def __init__(self, cores: list[Tensor], variables: list[int], num_rows: int) -> None:
        def cost(left: int, states: int, right: int, is_first: bool) -> int:
            rows = 1 if is_first else num_rows  # all rows start alike
            return _STEP + rows * states * (_STATE + right * (left + _ENTRY))

        self._cores, digits = list[Tensor](), list[list[int]]()
        for core, variable in zip(cores, variables, strict=True):
            inner, count, right = core.shape
            if self._cores:
                (left, states, _), is_first = self._cores[-1].shape, len(self._cores) == 1
                apart = cost(left, states, inner, is_first) + cost(inner, count, right, False)
                shape = left, states * count, right
                if math.prod(shape) <= _MAX_JOINED and cost(*shape, is_first) < apart:
                    core = torch.tensordot(self._cores.pop(), core, 1).view(shape)
            # Each site has its span, its variable, its states, and those of the span up to it.
            digits.append([len(self._cores), variable, count, core.shape[1]])
            self._cores.append(core)
        table = np.array(digits)
        table[:, 3] = np.array([core.shape[1] for core in self._cores])[table[:, 0]] // table[:, 3]
        self._digits = upload(table[table[:, 1] >= 0].T, cores[0].device)
        self._row_bytes = max([core[0].nbytes for core in self._cores[1:]], default=0)

    def fill(self, samples: Tensor, generator: torch.Generator | None) -> None:
        spans, variables, counts, places = self._digits
        row_bytes = 2 * self._row_bytes + 16 * len(self._cores) + 24 * len(spans)
        max_rows = max(256, _CACHE_BYTES // (self._row_bytes + 64)) if samples.is_cpu else 2**20
        for rows in chunks(len(samples), row_bytes, max_rows):
            size = len(self._cores) * len(part := samples[rows])
            levels = 1 - uniform(size, samples.device, generator).view(len(self._cores), -1)
            codes = self._draw(levels).index_select(0, spans) // places[:, None]
            part.T.index_copy_(0, variables, codes.fmod_(counts[:, None]))

    def _draw(self, levels: Tensor) -> Tensor:
        """Return the joint states, as (span, row)."""
        vectors, codes, shrinkage = self._cores[0].new_ones(1, 1), [], 1
        rows = torch.arange(levels.shape[1], device=levels.device)
        for core, level in zip(self._cores, levels, strict=True):
            (_, states, right), count = core.shape, len(vectors)
            branches = vectors.mm(core.flatten(1)).view(-1, right)
            masses = norm(branches).square_().view(count, states).cumsum(1, dtype=level.dtype)
            codes.append(
                torch.searchsorted(masses, level.view(count, -1) * masses[:, -1:]).view(-1)
            )
            vectors = branches.index_select(0, codes[-1].add(rows[:count], alpha=states))
            if (shrinkage := shrinkage * states) > _MAX_STATES:
                vectors, shrinkage = vectors / norm(vectors)[:, None], 1
        return torch.stack(codes)


def norm(vectors: Tensor) -> Tensor:
    parts = torch.view_as_real(vectors).flatten(-2) if vectors.is_complex() else vectors
    return torch.linalg.vector_norm(parts, dim=-1)
