"""Rows with their missing entries filled in: at random, or by the most probable values."""

import torch
from torch import Tensor

from tn2circ.arrays import as_count
from tn2circ.circuit.batches import name_row
from tn2circ.engine.sampling import choice
from tn2circ.engine.sampling.observations import Observations
from tn2circ.limits import check_size, computing_on
from tn2circ.models.evidence import Evidence
from tn2circ.models.masses import Masses
from tn2circ.models.search import best_completions


@torch.no_grad()
def sample(
    masses: Masses, evidence: Evidence, count: int, generator: torch.Generator | None
) -> Tensor:
    """Return `count` draws for each row, as (draw, row, variable)."""
    samples = masses.blank(evidence).repeat(count, 1, 1)
    with computing_on(masses.circuit.device):
        masses.fill(samples, evidence, generator)
    return samples


@torch.no_grad()
def most_probable(masses: Masses, evidence: Evidence, k: int, max_work: int) -> Tensor:
    """Return each row's k most probable completions, as (row, k, variable)."""
    circuit, is_missing = masses.circuit, evidence.values.isnan()
    counts, max_work = circuit.columns.states(circuit.device), as_count(max_work, "max_work")
    for row, variable in (is_missing & (counts == 0)).nonzero()[:1].tolist():
        raise ValueError(
            f"In {name_row(row, evidence.batch)}, variable {variable} is continuous and not "
            "observed, but an exact mode needs discrete ones. Observe it, or use `moments`."
        )
    num_completions = counts.double().where(is_missing, 1).prod(1)
    for (row,) in (num_completions < k).nonzero()[:1].tolist():
        raise ValueError(
            f"k is {k}, but {name_row(row, evidence.batch)} has only "
            f"{num_completions[row].item():.0f} completions. Ask for no more than that."
        )
    check_size("This many completions", [k, *evidence.values.shape], 8, "Ask for fewer.")
    masses.log_condition(evidence)
    best = masses.blank(evidence)[None]
    if not is_missing.any():
        return best.transpose(0, 1).expand(-1, k, -1)
    if k > 1 or not masses.is_deterministic:
        return best_completions(masses, evidence._replace(x=evidence.x.detach()), k, max_work).to(
            best.dtype
        )
    given = Observations(evidence.x.detach(), masses.pattern(evidence))
    choice.ancestry(given, circuit.snapshot()).fill_best(best, given)
    return best.transpose(0, 1)
