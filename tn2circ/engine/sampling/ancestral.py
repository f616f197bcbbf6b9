"""Samples of a monotone circuit: from the output down, each sum picks one of its terms."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from tn2circ.engine.sampling.draws import uniform
from tn2circ.engine.store import Snapshot
from tn2circ.engine.terms import Terms, constants, spell_out
from tn2circ.graph.expressions import Expression
from tn2circ.graph.nodes import Add, OneHot
from tn2circ.limits import chunks
from tn2circ.scaled import lift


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


class AncestralSampler:
    def __init__(self, expression: Expression, snapshot: Snapshot) -> None:
        self._graph = graph = expression.graph
        scopes, value = expression.structure.scopes, constants(graph, snapshot)
        self._terms: dict[int, Terms] = {}
        self._choices: dict[int, _Choice] = {}
        log_masses: dict[int, Tensor] = {}
        for number, (op, inputs, _) in enumerate(graph):
            if not scopes[number]:
                continue
            if isinstance(op, OneHot):
                options = torch.zeros(op.num_units, 1, dtype=torch.float64, device=snapshot.device)
            elif isinstance(op, Add):
                options = torch.stack([log_masses[k] for k in inputs], dim=1)
            else:
                terms = spell_out(graph, scopes, number, value, snapshot)
                every = torch.arange(terms.num_terms, device=snapshot.device)
                parts = [log_masses[f.node][terms.units(f, every)] for f in terms.factors]
                options = torch.stack(parts).sum(0)[:, None]
                if terms.weight is not None:
                    options = (options + lift(terms.weight).log_abs()).T
                self._terms[number] = terms._replace(weight=None)
            if isinstance(op, Add) or (number in self._terms and terms.weight is not None):
                self._choices[number] = _Choice.of(options)
            log_masses[number] = options.logsumexp(1)

    def fill(self, samples: Tensor, snapshot: Snapshot, generator: torch.Generator | None) -> None:
        """Write a draw into each row of `samples`."""
        for part in chunks(len(samples), 16 * math.isqrt(len(self._graph)) * 8):
            self._fill(samples[part], generator)

    def _fill(self, samples: Tensor, generator: torch.Generator | None) -> None:
        # The rows that reach each node, and the unit of it that each has picked.
        everyone = torch.arange(len(samples), device=samples.device)
        visits = {len(self._graph) - 1: [(everyone, torch.zeros_like(everyone))]}
        for number in reversed(range(len(self._graph))):
            if number not in visits:
                continue
            rows, units = (
                parts[0] if len(parts) == 1 else torch.cat(parts)
                for parts in zip(*visits.pop(number), strict=True)
            )
            op, inputs, variable = self._graph[number]
            picks = (
                self._choices[number].draw(units, generator) if number in self._choices else units
            )
            if isinstance(op, OneHot):
                samples[rows, variable] = units
            elif isinstance(op, Add):
                for position, k in enumerate(inputs):
                    chosen = picks == position
                    visits.setdefault(k, []).append((rows[chosen], units[chosen]))
            else:
                for factor in (terms := self._terms[number]).factors:
                    visits.setdefault(factor.node, []).append((rows, terms.units(factor, picks)))
