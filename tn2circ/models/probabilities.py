"""Probabilities under evidence, as ratios of masses. Results are float64, with flat batches."""

import math

import torch
from torch import Tensor

from tn2circ.arrays import ArrayLike, as_tensor
from tn2circ.circuit import Circuit
from tn2circ.circuit.batches import broadcast, name_row
from tn2circ.engine.posteriors import Posteriors
from tn2circ.limits import check_size, chunks, computing_on
from tn2circ.models.evidence import Evidence, read_evidence, read_mask
from tn2circ.models.masses import Masses, checked_total


def log_conditional(
    masses: Masses, x: Tensor, observed: ArrayLike, given: ArrayLike, weights: ArrayLike
) -> tuple[Tensor, torch.Size]:
    """Return log p(observed | given, weights) for each row, and the batch shape."""
    x = x.to(masses.circuit.device)
    is_given = read_mask(False if given is None else given, "given", x)
    if observed is not None:
        observed = read_mask(observed, "observed", x)
        shape = broadcast("`observed`", observed.shape, x.shape)
        shape = broadcast("`given`", is_given.shape, shape)
        is_stray = (is_given & ~observed).expand(shape).reshape(-1, shape[-1])
        for row, variable in is_stray.nonzero()[:1].tolist():
            raise ValueError(
                f"In {name_row(row, shape[:-1])}, variable {variable} is `given` but not "
                "`observed`. Only an observed entry can be conditioned on: mark it in both."
            )
    evidence = read_evidence(masses.circuit, x, observed, weights, is_given.shape[:-1])
    is_given = is_given.expand(*evidence.batch, x.shape[-1]).reshape(-1, x.shape[-1])
    is_target = ~is_given[:, : evidence.layout.first] & masses.circuit.columns.in_scope(x.device)
    if given is None and weights is None:
        log_given = checked_total(masses.log_total())
    else:
        condition = evidence.with_values(evidence.values.masked_fill(is_target, math.nan))
        log_given = masses.log_condition(condition)
    is_target = is_target & ~evidence.values.isnan()
    log_probs = _bounded(masses, masses.log_masses(evidence) - log_given, is_target)
    return log_probs, evidence.batch


def log_completions(masses: Masses, evidence: Evidence, completions: Tensor) -> Tensor:
    """Return the log probability of (k, row, variable) completions, given each row's evidence."""
    is_missing = evidence.values.isnan()
    dtype = torch.promote_types(completions.dtype, evidence.x.dtype)
    values = completions.to(dtype).where(is_missing, evidence.values)  # as observed, unrounded
    rows = torch.arange(len(evidence.x), device=values.device).repeat(len(values))
    log_masses = masses.log_masses(evidence.with_values(values.flatten(0, 1), rows))
    return _bounded(
        masses, log_masses.view(values.shape[:2]) - masses.log_condition(evidence), is_missing
    )


def _bounded(masses: Masses, log_ratios: Tensor, is_target: Tensor) -> Tensor:
    """Remove the rounding that would take a probability above 1, or off it with no target."""
    is_density = (is_target & (masses.circuit.columns.states(is_target.device) == 0)).any(1)
    excess = log_ratios.detach().clamp(min=0).masked_fill(is_density, 0)
    return (log_ratios - excess).where(is_target.any(1), 0)


def table(masses: Masses, evidence: Evidence, variables: list[int]) -> Tensor:
    """Return the joint table of some variables, as (row, *states)."""
    counts = [masses.circuit.expression.num_states[variable] for variable in variables]
    return log_table(masses, evidence, variables).softmax(1).view((len(evidence.x), *counts))


def log_table(masses: Masses, evidence: Evidence, variables: list[int]) -> Tensor:
    """Return the log masses of that table, as (row, joint state)."""
    counts = [masses.circuit.expression.num_states[variable] for variable in variables]
    if 0 in counts:
        raise ValueError(
            f"Variable {variables[counts.index(0)]} is continuous, so it has no table. "
            "Use `moments`, `log_box_prob`, or `log_prob` for its density."
        )
    num_rows, device = len(evidence.x), evidence.x.device
    check_size("This table", [max(1, num_rows), *counts], 32, "Ask for fewer variables.")
    size, parts = math.prod(counts), [evidence.x.new_zeros(0, dtype=torch.float64)]
    places = torch.tensor(
        [math.prod(counts[k + 1 :]) for k in range(len(counts))], device=device
    ).long()
    for part in chunks(num_rows * size, 4 * evidence.x.shape[1] * evidence.x.itemsize):
        entries = torch.arange(part.start, part.stop, device=device)
        rows, states = entries // size, entries[:, None] // places % places.new_tensor(counts)
        values = evidence.values[rows]
        known = values[:, variables]
        agrees = ((known == states) | known.isnan()).all(1)
        values[:, variables] = states.to(values.dtype)
        parts.append(masses.log_masses(evidence.with_values(values, rows)).where(agrees, -math.inf))
    log_masses = torch.cat(parts).view(num_rows, size)
    masses.check_possible(evidence, log_masses.amax(1))
    return log_masses


def posteriors(masses: Masses, evidence: Evidence) -> Posteriors:
    """Return every discrete variable's posterior table, and the moments of the others."""
    circuit, values = masses.circuit, evidence.values.detach().double()
    with computing_on(circuit.device):
        result = masses.posteriors(evidence)
    counts, is_known = circuit.columns.states(values.device), ~values.isnan()
    is_discrete, tables = counts > 0, result.probabilities
    # Shares that are far from summing to 1 show a mass that was only rounding.
    is_noise = (~((tables.sum(2) - 1).abs() < 0.5) & is_discrete & ~is_known).any(1)
    masses.check_possible(evidence, (~is_noise).double().log())
    tables.clamp_(min=0)  # rounding may leave a zero slightly negative
    tables /= (
        tables.sum(2, keepdim=True).clamp_(min=0.5).masked_fill_(is_known[..., None], math.inf)
    )
    if tables.shape[2]:
        is_state = (is_known & is_discrete)[..., None]
        tables.scatter_add_(2, values[..., None].where(is_state, 0).long(), is_state.double())
    return result


def moments(masses: Masses, evidence: Evidence) -> list[Tensor]:
    """Return every variable's posterior mean and variance."""
    result, values = posteriors(masses, evidence), evidence.values.detach().double()
    tables, is_known = result.probabilities, ~values.isnan()
    states = torch.arange(tables.shape[2], device=values.device, dtype=values.dtype)
    is_discrete = masses.circuit.columns.states(values.device) > 0
    means = (tables @ states).where(is_discrete, result.means)
    spreads = (states - means[..., None]).square_().mul_(tables).sum(2)
    variances = spreads.where(is_discrete, result.variances).clamp(min=0) * ~is_known
    return [values.where(is_known, means), variances]


def read_box(circuit: Circuit, low: ArrayLike, high: ArrayLike) -> Tensor:
    """Return checked bounds as (*batch, variable, 2)."""
    ends = [as_tensor(end, name).to(circuit.device) for end, name in ((low, "low"), (high, "high"))]
    shape = broadcast("`high`", ends[1].shape, ends[0].shape)
    shape = shape if shape and shape[-1] > 1 else torch.Size([*shape[:-1], circuit.columns.count])
    ends = [
        circuit.columns.shaped(end.expand(shape), name)
        for end, name in zip(ends, ("low", "high"), strict=True)
    ]
    bounds = torch.stack([end.double()[..., : circuit.columns.count] for end in ends], dim=-1)
    for *row, variable in (~(bounds[..., 0] <= bounds[..., 1])).nonzero()[:1].tolist():
        first, last = bounds[(*row, variable)].tolist()
        raise ValueError(
            f"The box has low = {first} and high = {last} for variable {variable}. "
            "Give low <= high, with -inf and inf for no bound."
        )
    return bounds


def log_box(masses: Masses, evidence: Evidence, bounds: Tensor) -> Tensor:
    """Return the log probability of each row's box, given its evidence."""
    values = evidence.values
    bounds = bounds.expand(*evidence.batch, -1, 2).reshape(*values.shape, 2)
    counts, (low, high) = masses.circuit.columns.states(values.device), bounds.split(1, 2)
    states = torch.arange(max(2, int(counts.max())), device=values.device)

    def padded(tensor: Tensor) -> Tensor:
        return torch.nn.functional.pad(tensor, (0, len(states) - tensor.shape[2]))

    weights = ((low <= states) & (states <= high)).double()
    weights = weights * padded(evidence.extras) if evidence.layout.width else weights
    boxed = evidence.with_extras(weights.where(counts[:, None] > 0, padded(bounds)), has_box=True)
    is_outside = (
        (values < low[..., 0]) | (values > high[..., 0])
    ) & masses.circuit.columns.in_scope(values.device)
    log_probs = masses.log_masses(boxed) - masses.log_condition(evidence)
    return log_probs.clamp(max=0).masked_fill(is_outside.any(1), -math.inf)
