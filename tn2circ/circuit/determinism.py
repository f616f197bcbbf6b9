"""A sufficient test that no sum ever has two non-zero terms, from structure and zeros alone."""

import functools

import numpy as np
from torch import Tensor

from tn2circ.circuit.zeros import prove
from tn2circ.engine.regions import Region, each_region
from tn2circ.engine.store import Snapshot, Storage
from tn2circ.engine.terms import constants, spelled_size
from tn2circ.graph.expressions import Expression
from tn2circ.graph.nodes import Node, OneHot, Power
from tn2circ.graph.powers import SignedPower
from tn2circ.limits import check_size, collector_paused
from tn2circ.scaled import UnitScaled

_MAX_WRITTEN = 2**26  # entries of factored weights; the test gives up rather than write out more


def has_one_term(expression: Expression, storage: Storage) -> bool:
    """Return True if a circuit is structured, and no unit has two non-zero terms at any x."""
    if expression.hidden or expression.structure.structure_fault:
        return False
    return prove(has_one_term, expression, storage, functools.partial(_test, expression))


@collector_paused()
def _test(expression: Expression, snapshot: Snapshot) -> bool:
    graph, scopes = expression.graph, expression.structure.scopes
    if not scopes[-1]:
        return True
    if spelled_size(graph, scopes, counts_stored=False) > _MAX_WRITTEN:
        return False
    value, patterns = constants(graph, snapshot), dict[Node, Tensor]()

    # With ones for the non-zero weights, a merged weight counts the paths to each term.
    def pattern(number: int) -> Tensor:
        while isinstance(graph[number].op, Power | SignedPower):  # they keep the zeros
            (number,) = graph[number].inputs
        if (node := graph[number]) not in patterns:
            numbers = value(number)
            is_used = (numbers.mantissa if isinstance(numbers, UnitScaled) else numbers).bool()
            patterns[node] = is_used.to(snapshot.dtype)
        return patterns[node]

    # For each region, 1 where two units may both be non-zero; only the diagonal, if that is all.
    overlaps: dict[int, np.ndarray] = {}
    for number, region in each_region(graph, scopes, snapshot, pattern):
        parts = [overlaps.pop(k) for k in region.children]
        if not parts:
            is_discrete = isinstance(graph[region.leaves[0]].op, OneHot)
            parts = [np.ones([region.num_terms] * (1 if is_discrete else 2), np.float32)]
        elif region.is_hadamard:
            is_diagonal = any(part.ndim == 1 for part in parts)
            parts = [functools.reduce(np.multiply, map(_diagonal, parts) if is_diagonal else parts)]
        if (overlap := _overlap(region, parts)) is None:
            return False
        overlaps[number] = overlap
    return True


def _overlap(region: Region, parts: list[np.ndarray]) -> np.ndarray | None:
    """Return the overlaps of a region's units given its factors', or None if some terms overlap."""
    weight, is_diagonal = region.weight, all(part.ndim == 1 for part in parts)
    if weight is None and len(parts) == 1:
        return parts[0]
    is_alive = functools.reduce(lambda a, b: np.outer(a, b).ravel(), map(_diagonal, parts))
    if weight is None and is_diagonal:
        return is_alive
    check_size("The test of determinism", [region.num_units] * 2, 8)
    if isinstance(weight, UnitScaled):
        weight = weight.to_tensor(weight.mantissa.dtype)
    counts = np.diag(is_alive) if weight is None else np.minimum(weight.numpy(force=True).real, 2)
    if is_diagonal and (counts.sum(1) * is_alive).max() <= 1:  # as in an automaton
        return np.sign(is_alive @ counts)
    reached, before = counts, 1
    for part in parts:
        reached = reached.reshape(before, len(part), -1)
        reached = part[:, None] * reached if part.ndim == 1 else part @ reached
        before *= len(part)
    reached = reached.reshape(counts.shape)
    if (reached * counts).max() > 1:  # a term that overlaps more than itself
        return None
    pairs = np.sign(counts.T @ reached)
    return _diagonal(pairs) if np.count_nonzero(pairs) == pairs.trace() else pairs


def _diagonal(overlap: np.ndarray) -> np.ndarray:
    return overlap if overlap.ndim == 1 else overlap.diagonal().copy()
