"""Which sampler serves a model and its evidence."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from tn2circ.engine.chain import Chain, chain_of, kernels, purified_chain_of
from tn2circ.engine.sampling import sequential
from tn2circ.engine.sampling.ancestral import Ancestry
from tn2circ.engine.sampling.draws import seed_from
from tn2circ.engine.sampling.observations import Observations
from tn2circ.engine.sampling.unconditional import CanonicalSampler
from tn2circ.engine.store import Snapshot
from tn2circ.engine.terms import spelled_size
from tn2circ.graph.expressions import Expression
from tn2circ.limits import chunks

_MAX_SPELLED = 2**24  # entries
_ROW_OVERHEAD, _WORK_PER_SITE = 1000, 2**8  # multiply-adds
_MAX_CANCELLATION = 20  # bits


def fill(
    samples: Tensor,
    given: Observations,
    snapshot: Snapshot,
    generator: torch.Generator | None,
    check: Callable[[], object],
) -> None:
    """Complete `samples`, (draw, row, variable), by draws given each row's evidence.

    `check` raises if some evidence is impossible. The kernels find that out on their way.
    """
    pattern, expression = given.pattern, given.pattern.operand
    if pattern.is_squared and _fill_chain(samples, given, snapshot, generator):
        return
    if pattern.num_states:
        chain = _any_chain(expression, snapshot) if pattern.is_squared else None
        masked = chain and chain.masked(snapshot, given.x, pattern.evidence)
        if masked and masked.draw(samples, generator):
            return
        check()
    else:  # without evidence it depends on the parameters alone, so passing once is enough
        snapshot.memo((fill, pattern.is_squared), lambda: check() is None, expression)

    if not pattern.is_mass:
        ancestry(given, snapshot).fill(samples, given, generator)
    elif not pattern.is_squared or pattern.num_states or not _suits_qr(expression, snapshot):
        sequential.fill(samples, given, snapshot, generator)
    elif not _fill_on_accelerator(samples.flatten(0, 1), expression, snapshot, generator):
        sampler = snapshot.memo(
            CanonicalSampler, lambda: CanonicalSampler(expression, snapshot), expression
        )
        sampler.fill(samples.flatten(0, 1), snapshot, generator)


def ancestry(given: Observations, snapshot: Snapshot) -> Ancestry:
    expression, power = given.pattern.operand, 1 + given.pattern.is_squared
    return snapshot.memo(
        (Ancestry, power), lambda: Ancestry(expression, snapshot, power), expression
    )


def _suits_qr(expression: Expression, snapshot: Snapshot) -> bool:
    """A canonical form needs discrete variables, and dense weights, which a lattice's are not."""
    if 0 in expression.num_states.values():
        return False
    size = expression.memo(
        spelled_size, lambda: spelled_size(expression.graph, expression.structure.scopes)
    )
    return size <= _MAX_SPELLED + 16 * sum(map(len, snapshot.weights))


def _any_chain(expression: Expression, snapshot: Snapshot) -> Chain | None:
    return (purified_chain_of if expression.hidden else chain_of)(expression, snapshot)


def _fill_on_accelerator(
    samples: Tensor, expression: Expression, snapshot: Snapshot, generator: torch.Generator | None
) -> bool:
    """Fill rows without evidence and return True, if this is a chain whose walks can."""
    chain = _any_chain(expression, snapshot)
    if not (chain and (padded := chain.padded(snapshot))):
        return False
    return padded.draw(samples, chain.repeats[chain.variables >= 0], generator)


def _fill_chain(
    samples: Tensor, given: Observations, snapshot: Snapshot, generator: torch.Generator | None
) -> bool:
    """Fill the samples by the kernels and return True, if they suit and all masses are positive."""
    x, pattern, (num_draws, num_rows, _) = given.x, given.pattern, samples.shape
    if (chain := chain_of(pattern.operand, snapshot)) is None:
        return False
    work = num_rows * (chain.gram_work + 2 * num_draws * chain.row_work)
    # Without evidence a canonical form draws faster, but takes Python's time for each site.
    draw_work = num_rows * num_draws * (chain.row_work / len(chain.shapes) + _ROW_OVERHEAD)
    if not pattern.num_states and draw_work > _WORK_PER_SITE * len(chain.shapes):
        return False
    if (packed := chain.packed_for_grams(snapshot, work)) is None:
        return False
    if not pattern.num_states and kernels().cancellation(packed) > _MAX_CANCELLATION:
        return False
    seed, out = seed_from(generator), samples.flatten(0, 1)
    numbers = np.arange(len(out)).reshape(num_draws, num_rows).T
    pending, is_missing = np.ones(num_rows, bool), np.isnan(x.numpy())

    # A row that observes only one end needs no Gram matrices of its own.
    directions = [False, True] if pattern.operand.num_outputs == 1 else [False]
    for is_reversed in [] if pattern.evidence.width else directions:
        cuts = _cuts(is_missing, chain.variables[::-1] if is_reversed else chain.variables)
        if not len(rows := np.flatnonzero(pending & (cuts >= 0))):
            continue
        directed = chain_of(pattern.operand, snapshot, is_reversed=is_reversed)
        if directed and (cores := directed.packed_for_grams(snapshot, work)):
            known, pending[rows] = x[torch.from_numpy(rows)].nan_to_num(), False
            if not kernels().draw_after(cores, known, cuts[rows], numbers[rows], out, seed):
                return False
    remaining = np.flatnonzero(pending)
    for part in chunks(len(remaining), chain.weights_bytes):
        weights = chain.state_weights(x[torch.from_numpy(remaining[part])], pattern.evidence)
        if not kernels().draw_weighted(packed, weights, numbers[remaining[part]], out, seed):
            return False
    return True


def _cuts(is_missing: np.ndarray, variables: np.ndarray) -> np.ndarray:
    """Return each row's first missing site, or -1 if it observes any after that."""
    is_open = is_missing[:, variables] & (variables >= 0)
    cuts = np.where(is_open.any(1), is_open.argmax(1), len(variables))
    is_beyond = np.arange(len(variables)) >= cuts[:, None]
    return np.where((is_beyond & ~is_open & (variables >= 0)).any(1), -1, cuts)
