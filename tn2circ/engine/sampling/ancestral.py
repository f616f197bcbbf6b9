"""From the output down, each sum picks one term: at random for a monotone circuit's
samples, or the largest for a deterministic circuit's mode."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from tn2circ.engine.sampling.continuous import draw_units, integrand_of, open_uniform
from tn2circ.engine.sampling.draws import categorical, uniform
from tn2circ.engine.sampling.observations import Observations
from tn2circ.engine.store import Snapshot
from tn2circ.engine.terms import Terms, constants, spell_out
from tn2circ.graph.expressions import Expression
from tn2circ.graph.nodes import Add, Density, Einsum, OneHot
from tn2circ.leaves.base import Integrand
from tn2circ.limits import chunks
from tn2circ.scaled import lift
from tn2circ.scaled.per_unit import FEW_TERMS, finite

_SAFE = -700  # the exponential of more than this is a normal double

# For each node: the draws and rows that reach it, and the unit of it that each has picked.
Visits = dict[int, list[tuple[Tensor, Tensor, Tensor]]]


class _Choice(NamedTuple):
    """For each unit, a distribution over terms, as one increasing list of thresholds."""

    thresholds: Tensor  # unit + cumulative probability, flattened from (unit, term)
    num_terms: int

    @classmethod
    def of(cls, log_masses: Tensor) -> "_Choice":
        cumulative = log_masses.softmax(1).nan_to_num(1.0).cumsum(1)
        units = torch.arange(len(cumulative), device=cumulative.device)[:, None]
        return cls((units + cumulative / cumulative[:, -1:]).flatten(), cumulative.shape[1])

    def draw(self, units: Tensor, generator: torch.Generator | None) -> Tensor:
        target = units + uniform(len(units), units.device, generator)
        target = target.minimum(torch.nextafter(units.double() + 1, target.new_zeros(())))
        return torch.searchsorted(self.thresholds, target, right=True) - units * self.num_terms


class _Weights:
    """A sum's log weights, (unit, term), which nodes with tied weights share."""

    def __init__(self, logs: Tensor) -> None:
        self.logs = logs

    @functools.cached_property
    def totals(self) -> dict[bool, Tensor]:
        """Each unit's sum over its terms, and (True) its largest."""
        return {False: self.logs.logsumexp(1), True: self.logs.amax(1)}

    @functools.cached_property
    def choice(self) -> _Choice:
        return _Choice.of(self.logs)


class _Masses(NamedTuple):
    """Each node's log mass (row or 1, unit), and the choices of those that all rows share."""

    logs: dict[int, Tensor]
    choices: dict[int, _Choice]


class Ancestry:
    """A smooth, decomposable circuit in logarithms of absolute values, each raised to `power`."""

    def __init__(self, expression: Expression, snapshot: Snapshot, power: int = 1) -> None:
        self._graph = graph = expression.graph
        scopes, value = expression.structure.scopes, constants(graph, snapshot)
        self._nodes = [number for number, scope in enumerate(scopes) if scope]
        self._power = power
        self._prior: _Masses | None = None  # the masses without evidence
        self._terms: dict[int, Terms] = {}
        self._weights: dict[int, _Weights] = {}
        self._integrands: dict[int, Integrand] = {}
        self._tables: dict[int, int] = {}  # the variable of each sum over one indicator alone
        tied: dict[tuple, _Weights] = {}
        for number in self._nodes:
            op, inputs, _ = graph[number]
            if isinstance(op, Density):
                self._integrands[number] = integrand_of(
                    op.families, [graph[k] for k in inputs], snapshot
                )
            elif isinstance(op, Einsum):
                terms = spell_out(graph, scopes, number, value, snapshot)
                self._terms[number] = terms._replace(weight=None)
                if terms.weight is None:
                    continue
                if (key := (op, *[None if scopes[k] else graph[k] for k in inputs])) not in tied:
                    tied[key] = _Weights(power * lift(terms.weight).log_abs().T.contiguous())
                self._weights[number], leaf = tied[key], graph[terms.factors[0].node]
                if len(terms.factors) == 1 and isinstance(leaf.op, OneHot) and leaf.index >= 0:
                    self._tables[number] = leaf.index
        self._row_bytes = 8 * sum(graph[number].op.num_units for number in self._nodes)
        self._widest = max((terms.num_terms for terms in self._terms.values()), default=1)
        # Tables need no mass for each state of their indicators, unless the evidence is soft.
        read = {k for n in self._nodes if n not in self._tables for k in graph[n].inputs}
        self._beside_tables = [
            k for k in self._nodes if k in read or graph[k].inputs or k == self._nodes[-1]
        ]

    def fill(self, samples: Tensor, given: Observations, generator: torch.Generator | None) -> None:
        """Complete `samples`, (draw, row, variable), by draws given each row's evidence."""
        is_prior = not given.pattern.num_states
        for rows in chunks(len(given.x), 0 if is_prior else self._row_bytes):
            masses = self.prior(given) if is_prior else self._ascend(given[rows], maximises=False)
            draw_bytes = 32 * (self._widest * (not is_prior) + math.isqrt(len(self._nodes)))
            for draws in chunks(len(samples), draw_bytes * len(given.x[rows])):
                self._descend(samples[draws, rows], given[rows], masses, generator, maximises=False)

    def prior(self, nothing: Observations) -> _Masses:
        """Return the masses under rows that hold no evidence."""
        self._prior = self._prior or self._ascend(nothing, maximises=False)
        return self._prior

    def fill_from(
        self,
        samples: Tensor,
        starts: list[tuple[int, Tensor, Tensor]],
        nothing: Observations,
        generator: torch.Generator | None,
    ) -> None:
        """Fill `samples`, (draw, variable), from the chosen units of some (node, draws, units)."""
        visits: Visits = {}
        for number, draws, units in starts:
            visits.setdefault(number, []).append((draws, torch.zeros_like(draws), units))
        self._descend(samples[:, None], nothing, self.prior(nothing), generator, False, visits)

    def fill_best(self, samples: Tensor, given: Observations) -> None:
        """Complete `samples`, (1, row, variable), by each row's largest induced tree."""
        for rows in chunks(len(given.x), self._row_bytes + 32 * self._widest):
            masses = self._ascend(given[rows], maximises=True)
            self._descend(samples[:, rows], given[rows], masses, None, maximises=True)

    def _ascend(self, given: Observations, maximises: bool) -> _Masses:
        logs: dict[int, Tensor] = {}
        is_soft = given.pattern.evidence.width > 0
        for number in self._nodes if is_soft else self._beside_tables:
            op, _, variable = self._graph[number]
            if number in self._tables and not is_soft:
                x, weights = given.values(self._tables[number]), self._weights[number]
                at_states = weights.logs.index_select(1, x.nan_to_num().long()).T
                logs[number] = weights.totals[maximises].where(x.isnan()[:, None], at_states)
            elif isinstance(op, OneHot):
                logs[number] = given.log_weights(variable, op.num_units)
            elif isinstance(op, Density):
                x, integrand = given.values(variable)[None, :, None], self._integrands[number]
                values = integrand.integral().where(x.isnan(), integrand.at(x.nan_to_num()))[0]
                logs[number] = self._power * (values if integrand.is_log else values.abs().log())
            elif isinstance(op, Add):
                options = self._options(number, logs)
                logs[number] = options.amax(2) if maximises else options.logsumexp(2)
            elif number not in self._weights:
                logs[number] = self._options(number, logs)
            else:
                logs[number] = _reduce(
                    self._options(number, logs), self._weights[number].logs, maximises
                )
        return _Masses(logs, {})

    def _options(self, number: int, logs: dict[int, Tensor]) -> Tensor:
        """Return the log masses of a sum's (row, unit, input), or of a product's (row, term)."""
        if number not in self._terms:
            inputs = [logs[k] for k in self._graph[number].inputs]
            return torch.stack(torch.broadcast_tensors(*inputs), dim=2)
        terms = self._terms[number]
        every = torch.arange(terms.num_terms, device=logs[terms.factors[0].node].device)
        parts = [logs[factor.node][:, terms.units(factor, every)] for factor in terms.factors]
        return sum(parts[1:], parts[0])

    def _descend(
        self,
        samples: Tensor,
        given: Observations,
        masses: _Masses,
        generator: torch.Generator | None,
        maximises: bool,
        visits: Visits | None = None,
    ) -> None:
        def choose(number: int, rows: Tensor, units: Tensor) -> Tensor:
            is_shared, weights = len(masses.logs[number]) == 1, self._weights.get(number)
            if weights and number in self._tables and not given.pattern.evidence.width:
                picks = (
                    weights.logs.argmax(1)[units]
                    if maximises
                    else weights.choice.draw(units, generator)
                )
                if self._tables[number] in given.pattern.integrated:
                    return picks
                known = given.x[rows, self._tables[number]]
                return picks.where(known.isnan(), known.long())
            log_weights = weights.logs if weights else None
            if number not in masses.choices:
                options = self._options(number, masses.logs)
                if maximises or not is_shared:
                    rows = rows * (not is_shared)
                    scores = (
                        options[rows, units]
                        if log_weights is None
                        else options[rows] + log_weights[units]
                    )
                    return (
                        scores.argmax(1) if maximises else categorical(scores.softmax(1), generator)
                    )
                masses.choices[number] = _Choice.of(
                    options[0] if log_weights is None else options + log_weights
                )
            return masses.choices[number].draw(units, generator)

        every = torch.arange(samples[..., 0].numel(), device=samples.device)
        start = (every // samples.shape[1], every % samples.shape[1], torch.zeros_like(every))
        visits = visits or {self._nodes[-1]: [start]}
        for number in reversed(self._nodes):
            if number not in visits:
                continue
            draws, rows, units = (
                parts[0] if len(parts) == 1 else torch.cat(parts)
                for parts in zip(*visits.pop(number), strict=True)
            )
            op, inputs, variable = self._graph[number]
            if isinstance(op, OneHot):
                samples[draws, rows, variable] = units.to(samples.dtype)
            elif isinstance(op, Density) and not maximises:
                levels = open_uniform(len(units), units.device, generator)
                drawn = draw_units(self._integrands[number], units, levels)
                known = given.x[rows, variable]
                samples[draws, rows, variable] = drawn.where(known.isnan(), known).to(samples.dtype)
            elif isinstance(op, Add):
                picks = choose(number, rows, units)
                for position, k in enumerate(inputs):
                    if len(chosen := (picks == position).nonzero()[:, 0]):
                        visits.setdefault(k, []).append(
                            (draws[chosen], rows[chosen], units[chosen])
                        )
            elif isinstance(op, Einsum):
                picks = choose(number, rows, units) if number in self._weights else units
                for factor in (terms := self._terms[number]).factors:
                    visits.setdefault(factor.node, []).append(
                        (draws, rows, terms.units(factor, picks))
                    )


def _reduce(log_terms: Tensor, log_weights: Tensor, maximises: bool) -> Tensor:
    """Return each unit's sum or maximum over weighted terms, all in logarithms, as (row, unit)."""
    is_small = not log_terms.is_cpu and len(log_terms) * log_weights.numel() <= FEW_TERMS
    if not (maximises or is_small) and len(log_terms) > 1:
        tops = [finite(part.amax(1, keepdim=True)) for part in (log_terms, log_weights)]
        terms, weights = log_terms - tops[0], log_weights - tops[1]
        if sum(finite(part).min() for part in (terms, weights)) > _SAFE:
            return (terms.exp() @ weights.exp().T).log() + tops[0] + tops[1].T
    reduce = torch.amax if maximises else torch.logsumexp
    parts = chunks(len(log_terms), 64 * log_weights.numel())
    return torch.cat([reduce(log_terms[part, None] + log_weights, 2) for part in parts])
