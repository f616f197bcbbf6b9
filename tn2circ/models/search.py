"""The most probable completions, by a search whose bounds are exact marginals.

A pass assigns one variable at a time, and keeps the best partial rows. No
completion is more probable than a partial row, so the pass is exact once nothing
it dropped beats its k-th result. Until then it runs again, wider.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from tn2circ.errors import IntractableError
from tn2circ.limits import chunks
from tn2circ.models.evidence import Evidence
from tn2circ.models.masses import Masses

MAX_WORK = 2**25
_FIRST_WIDTH, _WIDENING = 8, 8
_CALL_WORK = 32  # the partial rows that take as long as one call of the engine
_IMPOSSIBLE = -1e300  # a completion of mass 0, which still beats an empty place


def best_completions(masses: Masses, evidence: Evidence, k: int, max_work: int) -> Tensor:
    """Return each row's k completions of largest mass, best first, as (row, k, variable)."""
    counts = masses.circuit.expression.num_states
    result = evidence.values.new_empty(len(evidence.x), k, evidence.layout.first)
    pending = torch.arange(len(result), device=result.device)
    floors = result.new_full((len(result),), -math.inf, dtype=torch.float64)
    width, work = max(k, _FIRST_WIDTH), result.new_zeros(len(result), dtype=torch.long)

    def spend(rows: Tensor, num_partial: Tensor) -> None:
        work[rows] += (num_partial + _CALL_WORK) * len(counts)
        if work.max() > max_work:
            raise _gave_up(max_work, "too flat for its length")

    num_open = int(evidence.values.isnan().any(0).sum())
    if num_open * _CALL_WORK * len(counts) > max_work:
        raise _gave_up(max_work, f"too long, with {num_open:,} variables to assign")
    while len(pending):
        unproved = []
        for part in chunks(len(pending), 4 * width * max(counts.values()) * evidence.x[0].nbytes):
            rows = pending[part]
            beam, scores, dropped = _beam(masses, evidence, rows, width, floors[rows], spend)
            places = torch.arange(k, device=rows.device).clamp(max=scores.shape[1] - 1)
            last = scores[:, places[-1]].masked_fill(places[-1] < k - 1, -math.inf)
            result[rows], floors[rows] = beam[:, places], last
            unproved.append(rows[(dropped > last) | (last == -math.inf)])
        pending, width = torch.cat(unproved), width * _WIDENING
    return result


def _gave_up(max_work: int, cause: str) -> IntractableError:
    return IntractableError(
        f"The search for the most probable rows needs more than {max_work:,} steps, each one "
        "variable of one partial row. It suits peaked distributions on tens of variables, and "
        f"this one is {cause}. Raise `max_work=`, observe more variables, or take the best of "
        "some draws, from `sample(..., return_log_prob=True)`, as a guess."
    )


def _beam(
    masses: Masses,
    evidence: Evidence,
    rows: Tensor,
    width: int,
    floors: Tensor,
    spend: Callable[[Tensor, Tensor], None],
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the completions (row, place, variable), their scores, and the best score dropped."""
    beam, scores = evidence.values[rows, None], floors.new_zeros(len(rows), 1)
    dropped, own = torch.full_like(floors, -math.inf), torch.arange(len(rows), device=rows.device)
    # A marginal and the completion that fills it may differ by rounding.
    floors = floors - 1e4 * torch.finfo(masses.circuit.dtype).eps * (1 + floors.abs().sqrt())
    is_open = beam[:, 0].isnan().any(0).tolist()
    for variable, count in masses.circuit.expression.num_states.items():
        if not is_open[variable]:
            continue
        states, known = torch.arange(count, device=rows.device), beam[..., variable, None]
        is_valid = (scores > -math.inf)[..., None] & (known.isnan() | (known == states))
        spend(rows, is_valid.sum((1, 2)))
        row, place, state = is_valid.nonzero().unbind(1)
        options = scores.new_full(is_valid.shape, -math.inf)
        for part in chunks(len(row), 4 * evidence.x[0].nbytes):
            values = beam[row[part], place[part]]
            values[:, variable] = state[part]
            logs = masses.log_masses(evidence.with_values(values, rows[row[part]]))
            options[row[part], place[part], state[part]] = logs.clamp(min=_IMPOSSIBLE)
        options = options.flatten(1)
        options.masked_fill_(options < floors[:, None], -math.inf)
        size = int((options > -math.inf).sum(1).max().clamp(1, width))
        scores, chosen = options.topk(min(size + 1, options.shape[1]), dim=1)
        if scores.shape[1] > size:
            dropped = dropped.maximum(scores[:, size])
        scores, chosen = scores[:, :size], chosen[:, :size]
        beam = beam[own[:, None], chosen // count]
        beam[..., variable] = chosen % count
    return beam, scores, dropped
