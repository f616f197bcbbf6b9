"""The three things that all queries are made of, by circuits or else from a table."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from tn2circ.arrays import check_one_device, common_dtype, upload
from tn2circ.circuit import Circuit
from tn2circ.circuit.calculus import deterministic, find_deterministic, power
from tn2circ.circuit.operators import derive
from tn2circ.circuit.residues import is_count, reduced, residues
from tn2circ.circuit.slopes import Slope, Varied
from tn2circ.circuit.zeros import prove
from tn2circ.engine.store import Snapshot
from tn2circ.engine.terms import contract
from tn2circ.errors import IntractableError, TooLargeError, format_variables
from tn2circ.graph.expressions import Integral, Mass, Product
from tn2circ.graph.powers import Raised
from tn2circ.models.evidence import read_evidence
from tn2circ.models.masses import checked_total
from tn2circ.models.model import Model
from tn2circ.models.probabilities import log_table
from tn2circ.scaled.per_unit import finite

T = TypeVar("T")
Exponents = dict[int, float]  # of each model that is a factor, by its position

# Joint states: a table of the first size is cheaper than any plan; the second is a last resort.
SMALL_TABLE, LARGE_TABLE = 2**12, 2**20


class Integrals:
    """Sums over the common support of powers of normalised models, in float64.

    Args:
        hint: the call that estimates the query, for the message if there is no exact answer.
        variables: those of the marginals that stand for the models; all by default.
    """

    def __init__(
        self, models: Sequence[Model], hint: str, variables: Sequence[int] | None = None
    ) -> None:
        check_models(*models)
        check_one_device("models", [model.circuit.device for model in models])
        states = models[0].circuit.expression.num_states
        self._models, self._hint = models, hint
        self._variables = list(states if variables is None else variables)
        counts = [states[k] or math.inf for k in self._variables]
        self.num_states = math.prod(map(float, counts))
        self._log_totals: dict[int, Tensor] = {}

    def log_sum(self, exponents: Exponents) -> Tensor:
        """Return the log of the sum of the product of these powers."""

        def by_circuits() -> Tensor:
            return self._log_integral(exponents) - self._log_scale(exponents)

        def by_table() -> Tensor:
            terms = self._log_terms(exponents)
            return terms.logsumexp(0) if terms.isfinite().any() else terms.max()

        return self._solve(by_circuits, by_table)

    def mean_log(self, which: int, exponents: Exponents) -> Tensor:
        """Return the mean of one model's log under the normalised product of these powers."""

        def by_circuits() -> Tensor:
            c = derive(Slope, [self._integral(exponents, varied=which)])
            values = contract(c.expression, c.storage)
            if values.mantissa[1] == 0:  # its gradient then needs the scale of the total
                values = contract(c.expression, c.storage, finite(values.exponent[0]).item())
            total, slope = values[0], values[1]
            log_total = checked_total(total.log_abs())
            if exponents == {which: 1}:
                self._log_totals.setdefault(which, log_total)
            mean = slope.mantissa.real / total.mantissa.real
            return mean * (slope.exponent - total.exponent).exp2() - self._log_total(which)

        def by_table() -> Tensor:
            shares = self._log_terms(exponents).softmax(0)
            return shares @ self.log_tables[which].nan_to_num(neginf=0)

        return self._solve(by_circuits, by_table)

    def is_inside(self, inner: int, outer: int) -> bool:
        """Return whether one model is exactly 0 wherever the other is."""

        def is_everywhere(snapshot: Snapshot) -> bool:
            count = residues(self._integral({outer: 0}).expression.graph, snapshot)
            return is_count(count, self._masses[outer].expression.num_states.values())

        def by_circuits() -> bool:
            support = self._form(outer)
            if prove("everywhere", support.expression, support.storage, is_everywhere):
                return True
            within, whole = self._integral({inner: 1, outer: 0}), self._integral({inner: 1})

            def loses_nothing(snapshot: Snapshot) -> bool:  # `inner` has the first stores of both
                a, b = (residues(c.expression.graph, snapshot) for c in (within, whole))
                return not reduced(a - b).any()

            return prove("inside", within.expression, within.storage, loses_nothing)

        def by_table() -> bool:
            return not (self.log_tables[inner].isfinite() & self.log_tables[outer].isinf()).any()

        return self._solve(by_circuits, by_table)

    def result(self, value: Tensor | float) -> Tensor:
        """Return an answer in the models' precision. A constant has a gradient of 0."""
        if not isinstance(value, Tensor):
            totals = [checked_total(p.masses.log_total()) for p in self._models]
            value = 0 * torch.stack(totals).sum() + value
        return value.to(common_dtype(p.circuit.dtype for p in self._models).to_real())

    @functools.cached_property
    def log_tables(self) -> list[Tensor]:
        """Each model's log probabilities, flat."""
        evidence = [read_evidence(p.circuit, None, None, None) for p in self._models]
        return [
            log_table(p.masses, none, self._variables)[0].log_softmax(0)
            for p, none in zip(self._models, evidence, strict=True)
        ]

    def _solve(self, by_circuits: Callable[[], T], by_table: Callable[[], T]) -> T:
        if self.num_states > SMALL_TABLE and "log_tables" not in vars(self):
            try:
                return by_circuits()
            except (IntractableError, TooLargeError) as error:
                is_pair = len(self._variables) <= 2 and self.num_states < math.inf
                if self.num_states > LARGE_TABLE and not is_pair:
                    raise type(error)(
                        f"{error} The variables also have too many joint states for a table, "
                        f"which takes up to {LARGE_TABLE:,}. For an estimate with an error bar: "
                        f"{self._hint}."
                    ) from None
        return by_table()

    def _log_terms(self, exponents: Exponents) -> Tensor:
        logs = torch.stack([self.log_tables[k] for k in exponents])
        terms = upload([*exponents.values()], logs.device, logs.dtype) @ logs.nan_to_num(neginf=0)
        return terms.masked_fill(logs.isinf().any(0), -math.inf)

    @functools.cached_property
    def _masses(self) -> list[Circuit]:
        masses = [find_deterministic(p.mass) or p.mass for p in self._models]
        others = masses[0].scope.difference(self._variables)
        masses = [derive(Integral, [mass], others) if others else mass for mass in masses]
        return [derive(Mass, [mass]) for mass in masses]

    def _form(self, which: int) -> Circuit:
        """Return a model's mass as a deterministic circuit."""
        mass, name = self._masses[which], "pq"[which]
        if mass.scope != self._models[which].circuit.scope:
            name = f"the marginal of {format_variables(mass.scope)}"
        return deterministic(mass, f"For {name}, this query")

    def _integral(self, exponents: Exponents, varied: int | None = None) -> Circuit:
        factors = []
        for k, exponent in exponents.items():
            if k == varied:
                factors.append(derive(Varied, [self._form(k)], exponent))
            elif exponent >= 1 and exponent % 1 == 0:
                mass = self._masses[k]
                factors.append(mass if exponent == 1 else power(mass, exponent))
            else:
                factors.append(derive(Raised, [self._form(k)], exponent, False))
        product = derive(Product, factors) if factors[1:] else factors[0]
        return derive(Integral, [product], product.scope)

    def _log_integral(self, exponents: Exponents) -> Tensor:
        """It lacks the circuits' `log_scale`, which cancels in every query."""
        c = self._integral(exponents)
        return contract(c.expression, c.storage).log_abs()[0]

    def _log_total(self, which: int) -> Tensor:
        # The model's own Z may be in single precision, whose error long sums would amplify.
        if which not in self._log_totals:
            self._log_totals[which] = checked_total(self._log_integral({which: 1}))
        return self._log_totals[which]

    def _log_scale(self, exponents: Exponents) -> Tensor:
        return torch.stack([a * self._log_total(k) for k, a in exponents.items()]).sum()


def check_models(*models: Model) -> None:
    for model in models:
        if not isinstance(model, Model):
            raise TypeError(
                f"A query takes models, not a {type(model).__name__}. Wrap a circuit or network "
                "in `Squared` or `Monotone`."
            )
    first, last = (models[k].circuit.expression.num_states for k in (0, -1))
    if first != last:
        differing = {variable for variable, _ in first.items() ^ last.items()}
        raise ValueError(
            f"p and q differ in the variables {format_variables(differing)}. Give both the same "
            "variables, with the same numbers of states."
        )
