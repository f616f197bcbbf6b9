"""Mixtures of models, which may be of different kinds and on different trees."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tn2circ.arrays import ArrayLike, as_parameter, check_finite, check_one_device, common_dtype
from tn2circ.circuit import Circuit, integrate
from tn2circ.circuit.operators import product_of
from tn2circ.engine.posteriors import Posteriors
from tn2circ.engine.sampling.draws import categorical
from tn2circ.errors import format_variables
from tn2circ.graph.expressions import Mass, Reciprocal, Total
from tn2circ.layers import Contraction
from tn2circ.models.evidence import Evidence
from tn2circ.models.masses import Masses, checked_total
from tn2circ.models.model import Model
from tn2circ.scaled import UnitScaled


class Mixture(Model):
    """p(x) = the sum of weights[k] p_k(x), over normalised models of the same variables.

    It shares the models' parameters. The weights are parameters too, which stay
    non-negative under any optimiser, and a weight of 0 stays 0.

    Args:
        weights: one for each model, in any scale; equal by default.
    """

    models: nn.ModuleList
    factors: nn.ModuleList  # a circuit without variables for each weight

    def __init__(self, models: Iterable[Model], weights: ArrayLike = None) -> None:
        models = _checked_models(models)
        circuits = [model.circuit for model in models]
        like = torch.empty(
            0,
            dtype=common_dtype(circuit.dtype for circuit in circuits).to_real(),
            device=circuits[0].device,
        )
        shares = _shares(weights, len(models))
        if (shares[shares > 0] < torch.finfo(like.dtype).tiny).any():
            raise ValueError(
                f"The weights are {shares.tolist()} of their sum, but {like.dtype} cannot hold the "
                "smallest. Raise it, or use `.double()` on the models."
            )
        shares = shares.to(like)
        self._assemble(models, [Circuit(Contraction([(share, ())], (), {})) for share in shares])

    @classmethod
    def of_factors(cls, models: Iterable[Model], factors: Sequence[Circuit]) -> "Mixture":
        """Return the mixture whose weights are the single parameters of these circuits."""
        models, mixture = _checked_models(models), cls.__new__(cls)
        _shares([factor.store.weights.abs().item() for factor in factors], len(models))
        mixture._assemble(models, factors)
        return mixture

    def _assemble(self, models: list[Model], factors: Sequence[Circuit]) -> None:
        parts, terms = [], []
        for model, factor in zip(models, factors, strict=True):
            factor.keep_non_negative()
            total = integrate(model.mass)
            inverse = Circuit.derive(Reciprocal(total.expression), [total])
            terms.append(product_of(product_of(factor, inverse), model.mass))
            parts.append(_Part(factor, model.masses, model.masses))
        total = Circuit.derive(Total(*(term.expression for term in terms)), terms)
        mass = Circuit.derive(Mass(total.expression), [total])
        super().__init__(_MixtureMasses(mass, parts))
        self._keep(models=nn.ModuleList(models), factors=nn.ModuleList(factors))

    @property
    def weights(self) -> Tensor:
        """The share of each model, as it is now. They sum to 1."""
        weights = torch.cat([factor.store.weights.abs() for factor in self.factors])  # type: ignore[union-attr, operator]
        return weights / weights.sum()


class _Part(NamedTuple):
    """The term `factor * masses / normaliser.total()`."""

    factor: Circuit
    masses: Masses
    normaliser: Masses

    def log_weight(self) -> Tensor:
        return UnitScaled.of(self.factor.store.weights.abs()).log_abs()[0]

    def log_coefficient(self) -> Tensor:
        return self.log_weight() - checked_total(self.normaliser.log_total())


class _MixtureMasses(Masses):
    """Each part answers by its own fastest route, which the sum as one circuit would lose."""

    def __init__(self, mass: Circuit, parts: list[_Part]) -> None:
        super().__init__(mass, is_squared=False)
        self._parts = parts

    @property
    def is_deterministic(self) -> bool:
        return False

    def times(self, product: Circuit, constraint: Circuit) -> Masses:
        parts = [p._replace(masses=p.masses.constrained(constraint)) for p in self._parts]
        return _MixtureMasses(product, parts)

    def log_total(self) -> Tensor:
        with torch.no_grad():
            for part in self._parts:
                checked_total(part.normaliser.log_total())
        return self._log_total()

    def _log_total(self) -> Tensor:
        return _log_sum(
            [
                p.log_weight()
                if p.masses is p.normaliser
                else p.log_coefficient() + p.masses.log_total()
                for p in self._parts
            ]
        )

    def log_complete(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        terms = []
        for part in self._parts:
            log_masses, log_total = part.masses.log_complete(rows)
            log_total = log_total if part.masses is part.normaliser else part.normaliser.log_total()
            terms.append(log_masses + (part.log_weight() - checked_total(log_total)))
        return _log_sum(terms), self._log_total()

    def log_masses(self, evidence: Evidence) -> Tensor:
        return _log_sum(self._log_terms(evidence))

    def posteriors(self, evidence: Evidence) -> Posteriors:
        result = Posteriors(self.circuit.expression, evidence.values)
        done = torch.zeros_like(result.means[:, :1])  # the share of the parts so far
        for part, shares in zip(self._parts, self._shares(evidence).T, strict=True):
            rows = shares.nonzero()[:, 0]
            own, share = part.masses.posteriors(evidence.select(rows)), shares[rows, None]
            result.probabilities[rows] += share[..., None] * own.probabilities
            # The spread between the means is summed as they meet, so that large ones do not cancel.
            gap, before = own.means - result.means[rows], done[rows]
            done[rows] = after = before + share
            result.means[rows] += gap * (share / after)
            result.variances[rows] += share * (own.variances + gap.square() * (before / after))
        return result

    def fill(self, samples: Tensor, evidence: Evidence, generator: torch.Generator | None) -> None:
        picks = categorical(self._shares(evidence).expand(len(samples), -1, -1), generator)
        for number, part in enumerate(self._parts):
            is_own = picks == number
            if not len(rows := is_own.any(0).nonzero()[:, 0]):
                continue
            places = is_own[:, rows].cumsum(0) - 1
            drawn = samples[: int(places.max()) + 1, rows]
            part.masses.fill(
                drawn.copy_(self.blank(evidence)[rows]), evidence.select(rows), generator
            )
            draws, own = is_own[:, rows].nonzero().unbind(1)
            samples[draws, rows[own]] = drawn[places[draws, own], own]

    def _log_terms(self, evidence: Evidence) -> list[Tensor]:
        return [part.masses.log_masses(evidence) + part.log_coefficient() for part in self._parts]

    def _shares(self, evidence: Evidence) -> Tensor:
        """Return each part's posterior probability, as (row, part)."""
        log_terms = torch.stack(self._log_terms(evidence), 1)
        self.check_possible(evidence, log_terms.amax(1))
        return log_terms.softmax(1)


def _log_sum(log_terms: list[Tensor]) -> Tensor:
    """Return `logsumexp`, with a gradient of 0 where all terms are 0."""
    stacked = torch.stack(log_terms)
    is_zero = (stacked == -math.inf).all(0)
    return stacked.masked_fill(is_zero, 0).logsumexp(0).masked_fill(is_zero, -math.inf)


def _checked_models(models: Iterable[Model]) -> list[Model]:
    listed = list(models) if isinstance(models, Iterable) else [None]
    if not all(isinstance(model, Model) for model in listed):
        raise TypeError(
            "A Mixture takes a list of models. Wrap each circuit or network in `Squared` or "
            "`Monotone`."
        )
    if not listed:
        raise ValueError("A Mixture needs at least one model.")
    check_one_device("models", [model.circuit.device for model in listed])
    columns = [(model.circuit.scope, model.circuit.columns.count) for model in listed]
    for number, (scope, count) in enumerate(columns):
        if (scope, count) != columns[0]:
            raise ValueError(
                f"Model {number} has the variables {format_variables(scope)} in {count} columns, "
                f"but model 0 has {format_variables(columns[0][0])} in {columns[0][1]}. "
                "Give all models of a Mixture the same ones."
            )
    return listed


def _shares(weights: ArrayLike, count: int) -> Tensor:
    weights = as_parameter([1] * count if weights is None else weights, "weights")
    check_finite(weights, "weights")
    if weights.shape != (count,) or weights.is_complex() or weights.min() < 0 or not weights.any():
        raise ValueError(
            f"The weights are {weights.tolist()}. Give one for each of the {count} models, real, "
            "not negative and not all 0. For a subtractive mixture, square an `add` of circuits."
        )
    weights = weights.double() / weights.max()
    return weights / weights.sum()
