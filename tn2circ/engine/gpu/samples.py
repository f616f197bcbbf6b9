"""Samples of a squared chain without evidence, a span of sites at a time.

A canonical form would take a QR decomposition for each site in turn. The Gram matrices that gave
Z serve instead: given the states so far, a mass is a quadratic form of the row's vector.
"""

import numpy as np
import torch
from torch import Tensor

from tn2circ.arrays import upload
from tn2circ.engine.gpu import norms
from tn2circ.engine.gpu.cores import PaddedChain, fused, rescale
from tn2circ.engine.gpu.norms import Environments
from tn2circ.engine.sampling.draws import uniform
from tn2circ.limits import chunks

_MAX_CANCELLATION = 2**20  # by which the diagonal terms of Z may exceed it
_FREE_ENTRIES = 2**22  # of a step's product, which takes no longer than the step's launches


def draw(
    chain: PaddedChain, samples: Tensor, repeats: np.ndarray, generator: torch.Generator | None
) -> bool:
    """Fill the rows of `samples`, and return whether it could.

    `repeats` says, for each of the chain's `sites`, how many states belong to one of its variable.
    """
    found = norms.environments(chain)
    if found is None or chain.memo(_cancels, lambda: _cancels(found)):
        return False
    cores = found.cores.values
    num_sites, rank, num_states, _ = cores.shape
    kernels = fused(cores)
    kernels = kernels if kernels and kernels.suits_draws(rank, num_states) else None
    depth = 0 if kernels else norms.depth_for(cores, _FREE_ENTRIES // len(samples))
    tables, length = chain.memo((draw, depth), lambda: _tables(found, depth)), 2**depth
    places = num_states ** torch.arange(length - 1, -1, -1, device=cores.device)[:, None]
    divisors = upload(repeats[:, None], cores.device) if (repeats > 1).any() else None
    for rows in chunks(len(samples), 48 * num_sites + 16 * tables[0, 0].numel(), len(samples)):
        count = len(tables) * len(samples[rows])
        levels = 1 - uniform(count, cores.device, generator).view(len(tables), -1)
        codes = kernels.draw(tables, levels) if kernels else _draw(tables, levels, length)
        states = (codes[:, None] // places % num_states).flatten(0, 1)[chain.sites]
        samples[rows, chain.columns] = (states if divisors is None else states // divisors).T
    return True


def _cancels(found: Environments) -> bool:
    """A Gram matrix loses twice the digits that a canonical form would."""
    terms = found.left.values[1:] * found.right.values[:-1]
    return bool((terms.diagonal(0, 1, 2).sum(1) > _MAX_CANCELLATION * terms.sum((1, 2))).any())


def _tables(found: Environments, depth: int) -> Tensor:
    """Return (span, left, 2*code, right): the forms of the cumulative masses, then the cores."""
    cores, length = norms.joined(found.cores.values, depth)[-1], 2**depth
    half = cores.flatten(1, 2).bmm(found.right.values[length - 1 :: length]).view_as(cores)
    return torch.cat([torch.einsum("nlsr,nmsr->nlsm", half, cores).cumsum(2), cores], 2)


def _draw(tables: Tensor, levels: Tensor, length: int) -> Tensor:
    """Return the first code of each span at which a row's share of the mass reaches its level."""
    num_rows, rank = levels.shape[1], tables.shape[1]
    rows, codes = torch.arange(num_rows, device=levels.device), []
    vectors = tables.new_zeros(num_rows, rank)
    vectors[:, 0] = 1
    for span, (table, level) in enumerate(
        zip(tables.flatten(2), levels[..., None], strict=True), 1
    ):
        forms, branches = vectors.mm(table).view(num_rows, 2, -1, rank).unbind(1)
        masses = forms.bmm(vectors[..., None])[..., 0]
        total = masses[:, -1:]  # rounding could make it negative
        codes.append(torch.searchsorted(masses, total.minimum(total * level))[:, 0])
        vectors = branches[rows, codes[-1]]
        if span * length % norms.SITES_PER_RESCALING == 0:
            vectors = rescale(vectors, 1).values
    return torch.stack(codes)
