"""Which sampler serves a model and its evidence."""

import numpy as np
import torch
from torch import Tensor

from tn2circ.engine.chain import chain_of, kernels
from tn2circ.engine.sampling.ancestral import Ancestry
from tn2circ.engine.sampling.conditional import ConditionalSampler
from tn2circ.engine.sampling.draws import seed_from
from tn2circ.engine.sampling.observations import Observations
from tn2circ.engine.sampling.unconditional import CanonicalSampler
from tn2circ.engine.store import Snapshot
from tn2circ.limits import chunks


def fill(
    samples: Tensor, given: Observations, snapshot: Snapshot, generator: torch.Generator | None
) -> None:
    """Complete `samples`, (draw, row, variable), by draws given each row's possible evidence."""
    pattern, expression = given.pattern, given.pattern.operand
    if not pattern.is_squared:
        ancestry(given, snapshot).fill(samples, given, generator)
    elif not pattern.num_states and not samples.is_floating_point():
        sampler = snapshot.memo(
            CanonicalSampler, lambda: CanonicalSampler(expression, snapshot), expression
        )
        sampler.fill(samples.flatten(0, 1), snapshot, generator)
    elif not _fill_chain(samples, given, snapshot, generator):
        tree = snapshot.memo(
            ConditionalSampler, lambda: ConditionalSampler(pattern, snapshot), pattern
        )
        tree.fill(samples, given, generator)


def ancestry(given: Observations, snapshot: Snapshot) -> Ancestry:
    expression, power = given.pattern.operand, 1 + given.pattern.is_squared
    return snapshot.memo(
        (Ancestry, power), lambda: Ancestry(expression, snapshot, power), expression
    )


def _fill_chain(
    samples: Tensor, given: Observations, snapshot: Snapshot, generator: torch.Generator | None
) -> bool:
    """Fill the samples by the kernels and return True, if this is a job for them."""
    x, pattern, (num_draws, num_rows, _) = given.x, given.pattern, samples.shape
    if (chain := chain_of(pattern.operand, snapshot)) is None:
        return False
    work = num_rows * (chain.gram_work + 2 * num_draws * chain.row_work)
    if (packed := chain.packed(snapshot, work)) is None:
        return False
    seed, out = seed_from(generator), samples.flatten(0, 1)
    numbers = np.arange(len(out)).reshape(num_draws, num_rows).T
    pending, is_missing = np.ones(num_rows, bool), np.isnan(x.numpy())

    # A row that observes only one end needs no Gram matrices of its own.
    for is_reversed in (False, True)[
        : 0 if pattern.evidence.width else 1 + (pattern.operand.num_outputs == 1)
    ]:
        is_known = ~is_missing[:, chain.variables[:: -1 if is_reversed else 1]]
        has_variable = chain.variables[:: -1 if is_reversed else 1] >= 0
        cuts = np.append(is_known | ~has_variable, np.zeros((num_rows, 1), bool), 1).argmin(1)
        is_beyond = np.arange(len(has_variable)) >= cuts[:, None]
        rows = np.flatnonzero(pending & ~(is_known & has_variable & is_beyond).any(1))
        if len(rows):
            directed = chain_of(pattern.operand, snapshot, is_reversed=is_reversed)
            if directed and (cores := directed.packed(snapshot, work)):
                known = x[torch.from_numpy(rows)].nan_to_num()
                kernels().draw_after(cores, known, cuts[rows], numbers[rows], out, seed)
                pending[rows] = False
    remaining = np.flatnonzero(pending)
    for part in chunks(len(remaining), 64 * int(chain.shapes[:, 1].sum())):
        weights = chain.state_weights(x[torch.from_numpy(remaining[part])], pattern.evidence)
        kernels().draw_weighted(packed, weights, numbers[remaining[part]], out, seed)
    return True
