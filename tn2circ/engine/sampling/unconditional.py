"""Samples of a discrete squared circuit without evidence: O(K^3) a node, or O(d r^2) a site."""

import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from tn2circ.engine import chain
from tn2circ.engine.regions import find_regions
from tn2circ.engine.sampling.canonical import Fork, States, canonical_form
from tn2circ.engine.sampling.draws import categorical, seed_from
from tn2circ.engine.sampling.spans import Spans, norm
from tn2circ.engine.store import Snapshot
from tn2circ.graph.expressions import Expression
from tn2circ.limits import chunks


class CanonicalSampler:
    def __init__(self, expression: Expression, snapshot: Snapshot) -> None:
        regions = find_regions(expression.graph, expression.structure.scopes, snapshot)
        self._root = canonical_form(regions, snapshot)
        self._path = _path(self._root)
        self._values_per_row = _values_per_row(self._root, wants_values=False)
        self._shapes, self._joined = None, dict[int, Spans]()
        if all(isinstance(fork.side, States) and len(fork.tensors) == 1 for fork in self._path):
            self._shapes = np.array([fork.tensors[0].shape for fork in self._path])

    def fill(
        self,
        samples: Tensor,
        snapshot: Snapshot,
        generator: torch.Generator | None,
        bras: Callable[[slice, int], Tensor] | None = None,
    ) -> None:
        """Write a draw into each row of `samples`.

        `bras(rows, variable)` gives the bases to draw in instead, as (row, outcome, state).
        """
        if self._shapes is not None and not bras:
            work = len(samples) * int(self._shapes.prod(1).sum())
            if chain.suits_kernels(self._shapes[1:], snapshot, work):
                chain.kernels().draw_isometric(self._packed, samples, seed_from(generator))
            else:
                self._spans(len(samples).bit_length()).fill(samples, generator)
            return
        for rows in chunks(len(samples), self._values_per_row * snapshot.dtype.itemsize):
            start = samples.new_ones((len(samples[rows]), 1), dtype=snapshot.dtype)
            own = functools.partial(bras, rows) if bras else None
            _descend(self._root, start, samples[rows], generator, own, wants_values=False)

    def _spans(self, bits: int) -> Spans:
        if bits not in self._joined:
            self._joined[bits] = Spans(*self._chain(), num_rows=2**bits)
        return self._joined[bits]

    def _chain(self) -> tuple[list[Tensor], list[int]]:
        """Return the isometries and their variables."""
        variables = [fork.side.variable for fork in self._path]  # type: ignore[union-attr]
        return [fork.tensors[0] for fork in self._path], variables

    @functools.cached_property
    def _packed(self) -> "chain.PackedChain":
        assert self._shapes is not None
        sizes, (cores, variables) = self._shapes.prod(1), self._chain()
        layout = np.column_stack([sizes.cumsum() - sizes, self._shapes, np.array(variables)])
        return chain.kernels().PackedChain(torch.cat([*map(torch.flatten, cores)]), layout)


def _path(fork: Fork | None) -> list[Fork]:
    path = []
    while fork:
        path.append(fork)
        fork = fork.rest
    return path


def _values_per_row(top: Fork, wants_values: bool) -> int:
    """Return a bound on the numbers that `_descend` holds at once for a row."""
    trail = highest = 0
    for fork in _path(top):
        side, rest = fork.bonds
        is_state = isinstance(fork.side, States)
        below = _values_per_row(fork.side, True) if isinstance(fork.side, Fork) else 0
        highest = max(highest, 4 * side * rest + below)
        trail += wants_values * (2 if is_state else side)
    return trail + highest


def _descend(
    top: Fork,
    vectors: Tensor,
    samples: Tensor,
    generator: torch.Generator | None,
    bras: Callable[[int], Tensor] | None,
    wants_values: bool,
) -> Tensor:
    """Draw the variables under `top`, each row from the pure state that its vector gives.

    With `wants_values`, return the values of the fork's functions there, up to a factor a row.
    """
    rows, trail = torch.arange(len(vectors), device=vectors.device), []
    vectors = _normalise(vectors)
    for fork in _path(top):
        coefficients = fork.open(vectors)  # (row, side, rest)
        if isinstance(fork.side, States):
            basis = bras(fork.side.variable) if bras and fork.side.variable >= 0 else None
            coefficients = coefficients if basis is None else basis @ coefficients
            norms = norm(coefficients)
            side = categorical(norms.square(), generator)
            picks = side.add(rows, alpha=norms.shape[1])
            vectors = coefficients.flatten(0, 1).index_select(0, picks)
            vectors /= norms.view(-1, 1).index_select(0, picks)
            if fork.side.variable >= 0:
                samples[:, fork.side.variable] = side
            if wants_values and basis is not None:
                side = basis[rows, side]
        else:
            # The side is in a mixture of pure states, one for each function of the rest. Draw
            # one, sample it, and forget which: the rest then follows from the side's values.
            bond = categorical((coefficients * coefficients.conj()).real.sum(1), generator)
            side = _descend(fork.side, coefficients[rows, :, bond], samples, generator, bras, True)
            vectors = _normalise((side[:, None] @ coefficients)[:, 0])
        if wants_values:
            trail.append((fork, side))
    values = vectors.new_ones(len(vectors), 1)
    for fork, side in reversed(trail):
        values = _normalise(fork.close(side, values))
    return values


def _normalise(vectors: Tensor) -> Tensor:
    return vectors / norm(vectors)[:, None]
