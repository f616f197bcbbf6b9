"""Samples of a squared circuit, in O(K^3) a node, or O(d r^2) a site of a chain."""

import functools
import math

import numpy as np
import torch
from torch import Tensor

from tn2circ.engine import chain
from tn2circ.engine.regions import find_regions
from tn2circ.engine.sampling.canonical import Fork, States, canonical_form
from tn2circ.engine.sampling.draws import categorical, uniform
from tn2circ.engine.store import Snapshot
from tn2circ.graph.expressions import Expression
from tn2circ.limits import chunks


class SquaredSampler:
    def __init__(self, expression: Expression, snapshot: Snapshot) -> None:
        regions = find_regions(expression.graph, expression.structure.scopes, snapshot)
        self._root = canonical_form(regions, snapshot)
        self._path = _path(self._root)
        self._widest = max(region.num_units for region in regions)
        self._widest = max(self._widest, *(min(r.num_terms, self._widest**2) for r in regions))
        self._shapes = None
        if all(isinstance(fork.side, States) and len(fork.tensors) == 1 for fork in self._path):
            self._shapes = np.array([fork.tensors[0].shape for fork in self._path])

    def fill(self, samples: Tensor, snapshot: Snapshot, generator: torch.Generator | None) -> None:
        """Write a draw into each row of `samples`."""
        if (shapes := self._shapes) is not None:
            work = len(samples) * int(shapes.prod(1).sum())
            if chain.suits_kernels(shapes[1:], snapshot, work):
                seed = int(uniform(1, samples.device, generator).item() * 2**53)
                self._kernels.draw(samples, seed)
                return
        # A row holds a matrix at each level of recursion, and a vector for each fork.
        levels = math.log2(self._root.num_variables) + 4
        num_values = levels * self._widest**2 + self._root.num_variables * self._widest
        for rows in chunks(len(samples), int(num_values) * snapshot.dtype.itemsize):
            start = samples.new_ones((len(samples[rows]), 1), dtype=snapshot.dtype)
            _descend(self._root, start, samples[rows], generator, wants_values=False)

    @functools.cached_property
    def _kernels(self) -> "chain.PackedChain":
        assert self._shapes is not None
        sizes, cores = self._shapes.prod(1), [fork.tensors[0].flatten() for fork in self._path]
        variables = [-1, *(fork.side.variable for fork in self._path[1:])]  # type: ignore[union-attr]
        layout = np.column_stack([sizes.cumsum() - sizes, self._shapes, variables])
        return chain.pack(torch.cat(cores), layout)


def _path(fork: Fork | None) -> list[Fork]:
    path = []
    while fork:
        path.append(fork)
        fork = fork.rest
    return path


def _descend(
    top: Fork,
    vectors: Tensor,
    samples: Tensor,
    generator: torch.Generator | None,
    wants_values: bool,
) -> Tensor:
    """Draw the variables under `top`, each row from the pure state that its vector gives.

    With `wants_values`, return the values of the fork's functions there, up to a factor a row.
    """
    rows, trail = torch.arange(len(vectors), device=vectors.device), []
    for fork in _path(top):
        coefficients = fork.open(_normalise(vectors))  # (row, side, rest)
        if isinstance(fork.side, States):
            side = categorical(_squared_norm(coefficients), generator)
            vectors = coefficients[rows, side]
            if fork.side.variable is not None:
                samples[:, fork.side.variable] = side
        else:
            # The side is in a mixture of pure states, one for each function of the rest. Draw
            # one, sample it, and forget which: the rest then follows from the side's values.
            bond = categorical(_squared_norm(coefficients.mT), generator)
            side = _descend(fork.side, coefficients[rows, :, bond], samples, generator, True)
            vectors = (side[:, None] @ coefficients)[:, 0]
        if wants_values:
            trail.append((fork, side))
    values = vectors.new_ones(len(vectors), 1)
    for fork, side in reversed(trail):
        values = _normalise(fork.close(side, values))
    return values


def _squared_norm(vectors: Tensor) -> Tensor:
    return (vectors * vectors.conj()).real.sum(-1)


def _normalise(vectors: Tensor) -> Tensor:
    return vectors * _squared_norm(vectors).rsqrt()[:, None]
