"""A sufficient test that no sum ever has two non-zero terms, from structure and zeros alone."""

import torch
from torch import Tensor

from tn2circ.engine.regions import find_regions
from tn2circ.engine.store import Snapshot
from tn2circ.engine.terms import constants
from tn2circ.graph.expressions import Expression
from tn2circ.graph.nodes import Density
from tn2circ.scaled import lift


def is_deterministic(expression: Expression, snapshot: Snapshot) -> bool:
    """Return True if the zeros of a structured circuit prove it deterministic."""
    graph, value = expression.graph, constants(expression.graph, snapshot)
    if expression.structure.structure_fault:
        return False
    if not expression.num_states:
        return True

    # With ones for the non-zero weights, a merged weight counts the paths to each term.
    def pattern(number: int) -> Tensor:
        return (lift(value(number)).mantissa != 0).to(snapshot.dtype)

    regions = find_regions(graph, expression.structure.scopes, snapshot, pattern)
    overlaps: list[Tensor] = []  # (unit, unit): 1 where two units may both be non-zero
    for region in regions:
        if region.children:
            parts = [overlaps[child] for child in region.children]
            parts = [torch.stack(parts).prod(0)] if region.is_hadamard else parts
        else:
            parts = [torch.eye(region.num_terms, dtype=torch.float64, device=snapshot.device)]
            if isinstance(graph[region.leaves[0]].op, Density):
                parts[0].fill_(1)
        if region.weight is None:
            counts = torch.eye(region.num_terms, dtype=torch.float64, device=snapshot.device)
        else:
            counts = lift(region.weight).to_tensor(torch.complex128).real.round()
        reached, is_alive, done = counts, counts.new_ones(1), 1
        for part in parts:
            reached = part @ reached.reshape(done, len(part), -1)
            is_alive, done = torch.outer(is_alive, part.diagonal()).flatten(), done * len(part)
        pairs = counts.T @ reached.reshape(counts.shape)
        # A unit's terms are disjoint if each overlaps only itself.
        if not torch.equal(pairs.diagonal(), is_alive @ counts):
            return False
        overlaps.append((pairs > 0).double())
    return True
