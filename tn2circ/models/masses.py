"""The mass of each row's evidence, by the cheapest expression that gives it."""

import functools
import math

import numpy as np
import torch
from torch import Tensor

from tn2circ.circuit import Circuit
from tn2circ.circuit.batches import name_row
from tn2circ.circuit.operators import multiply
from tn2circ.engine.chain import chain_sites, suits_kernels, suits_padding
from tn2circ.engine.evaluate import evaluate
from tn2circ.engine.jobs import Job
from tn2circ.engine.posteriors import Posteriors
from tn2circ.engine.sampling import choice
from tn2circ.engine.sampling.observations import Observations
from tn2circ.engine.sampling.sequential import NoMassError
from tn2circ.engine.terms import contract
from tn2circ.errors import TooLargeError
from tn2circ.graph.expressions import Expression, Integral, Marginal, Mass, Square
from tn2circ.graph.nodes import Einsum, Partial
from tn2circ.models.evidence import Evidence
from tn2circ.scaled import UnitScaled

_OBSERVED, _INTEGRATED, _MIXED = range(3)
_PLANNING_WORK = 2**18  # the multiply-adds that take as long as planning one node
_MAX_PATTERNS = 16  # whose plans are kept


class Masses:
    """A circuit, or its square, as a measure. Logarithms are float64, and lack `log_scale`."""

    def __init__(self, circuit: Circuit, is_squared: bool) -> None:
        self.circuit, self.is_squared = circuit, is_squared

    # The expressions hang on the circuit's own, so all its measures share their plans and their
    # Z, and follow `Circuit.replace_`.
    @property
    def mass(self) -> Expression:
        base = self.circuit.expression
        return base.memo(Square, lambda: Square(base)) if self.is_squared else base

    @property
    def _complete(self) -> Expression:
        """One amplitude is squared as a logarithm, which saves a few calls on a small job."""
        base = self.circuit.expression
        return self.mass if base.num_outputs > 1 or base.hidden else base

    @property
    def _total(self) -> Expression:
        return self.mass.memo(Integral, lambda: Integral(self.mass, self.circuit.scope))

    @property
    def mass_circuit(self) -> Circuit:
        return Circuit.derive(self.mass, [self.circuit]) if self.is_squared else self.circuit

    @property
    def is_deterministic(self) -> bool:
        """Whether one pass finds the mode."""
        try:
            return self.circuit.num_outputs == 1 and self.circuit.is_deterministic
        except TooLargeError:  # a search may still fit
            return False

    def constrained(self, constraint: Circuit) -> "Masses":
        """Return this measure times a non-negative circuit."""
        product = multiply(self.mass_circuit, constraint)
        return self.times(Circuit.derive(Mass(product.expression), [product]), constraint)

    def times(self, product: Circuit, constraint: Circuit) -> "Masses":
        return Masses(product, is_squared=False)

    def total(self) -> UnitScaled:
        return contract(self._total, self.circuit.storage)[0]

    def log_total(self) -> Tensor:
        return self.total().log_abs()

    def log_complete(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return the log mass of rows that miss nothing, and the log of the total."""
        values, total = evaluate([self._complete, self._total], self.circuit.storage, rows)
        return self._log_mass(values).expand(len(rows)), total.log_abs()[0, 0]

    def log_masses(self, evidence: Evidence) -> Tensor:
        """Return the log of the mass that agrees with each row, times its weights."""
        num_missing = evidence.values.isnan().sum(1)
        is_complete = num_missing == 0
        is_empty = (
            (num_missing == len(self.circuit.scope)) & ~is_complete & (not evidence.layout.width)
        )
        result = evidence.x.new_zeros(len(evidence.x), dtype=torch.float64)
        kinds = torch.stack([is_complete, is_empty, ~(is_complete | is_empty)])
        solvers = [self._log_complete_masses, self._log_empty_masses, self._log_partial_masses]
        for chosen, count, solve in zip(kinds, kinds.sum(1).tolist(), solvers, strict=True):
            if count and count == len(chosen):
                return solve(evidence)
            if count:
                result = result.masked_scatter(chosen, solve(evidence.select(chosen)))
        return result

    def log_condition(self, evidence: Evidence) -> Tensor:
        """Return the log mass of evidence that is to be conditioned on, and so must be possible."""
        log_masses = self.log_masses(evidence)
        self.check_possible(evidence, log_masses)
        return log_masses

    def check_possible(self, evidence: Evidence, log_masses: Tensor) -> None:
        for (row,) in (log_masses == -math.inf).nonzero()[:1].tolist():
            checked_total(self.log_total())
            raise _impossible(row, evidence)

    def posteriors(self, evidence: Evidence) -> Posteriors:
        """Return the shares that the downward pass finds for the variables that some row misses."""
        pattern = self.cheapest(evidence, len(evidence.x), integrates=False)
        job = Job(pattern, self.circuit.snapshot(), evidence.x.detach())
        result = Posteriors(self.circuit.expression, evidence.values)
        mass = job.forward()
        self.check_possible(evidence, mass.log_abs()[:, 0])
        if len(evidence.x) and pattern.mixed:
            job.find_posteriors(mass, result)
        return result

    def blank(self, evidence: Evidence) -> Tensor:
        """Return the observed values, with 0 for the others, in the dtype of samples."""
        is_discrete = all(self.circuit.expression.num_states.values())
        dtype = torch.long if is_discrete else self.circuit.dtype.to_real()
        return evidence.values.nan_to_num().to(dtype)

    def fill(self, samples: Tensor, evidence: Evidence, generator: torch.Generator | None) -> None:
        """Complete copies of `blank`, (draw, row, variable), by draws given each row's evidence."""
        check = functools.partial(self.log_condition, evidence)
        if not (samples.numel() and evidence.values.isnan().any()):
            check()
            return
        given = Observations(evidence.x.detach(), self.pattern(evidence))
        try:
            choice.fill(samples, given, self.circuit.snapshot(), generator, check)
        except NoMassError as error:
            raise _impossible(error.args[0], evidence) from None

    def pattern(self, evidence: Evidence, integrates: bool = True) -> Marginal:
        """Return the expression that is exact about which columns the rows observe."""
        return self._marginal(self._statuses(evidence, integrates), evidence.layout)

    def cheapest(self, evidence: Evidence, num_rows: int, integrates: bool = True) -> Marginal:
        """Return the rows' own pattern, unless the one that serves all patterns is cheaper."""
        statuses, expression = self._statuses(evidence, integrates), self.circuit.expression
        work = num_rows * expression.memo(("work", self.is_squared), self._mixed_work)
        is_general = work < _PLANNING_WORK * len(expression.graph)
        if (sites := chain_sites(expression)) and not is_general:
            # Only runs at the ends of a chain that all rows treat alike save any work.
            own = statuses[[site.variable for site in sites if site.variable >= 0]]
            runs = [
                np.append(end != end[0], True).argmax() * (end[0] != _MIXED)
                for end in (own, own[::-1])
            ]
            shapes = np.array([site.shape for site in sites])
            is_costly = not integrates or not self.is_squared or sum(runs) < 0.75 * len(own)
            is_general = is_costly and (
                suits_kernels(shapes, self.circuit, work)
                or suits_padding(shapes, self.circuit, num_rows * self.is_squared)
            )
        if is_general:
            statuses[:] = _MIXED
        return self._marginal(statuses, evidence.layout)

    def _evaluate(self, expression: Expression, x: Tensor) -> UnitScaled:
        return evaluate([expression], self.circuit.storage, x)[0]

    def _log_mass(self, values: UnitScaled) -> Tensor:
        return (1 if self._complete is self.mass else 2) * values.log_abs()[:, 0]

    def _log_complete_masses(self, evidence: Evidence) -> Tensor:
        values = evidence.values
        log_masses = self._log_mass(self._evaluate(self._complete, values)).expand(len(values))
        if not evidence.layout.width:
            return log_masses
        is_discrete = self.circuit.columns.states(values.device) > 0
        states = values.detach().where(is_discrete, 0).long()
        weights = evidence.extras.gather(2, states[..., None])[..., 0].where(is_discrete, 1)
        return log_masses + UnitScaled.of(weights).log_abs().sum(1)

    def _log_empty_masses(self, evidence: Evidence) -> Tensor:
        return self.log_total().expand(len(evidence.x))

    def _log_partial_masses(self, evidence: Evidence) -> Tensor:
        return self._evaluate(self.cheapest(evidence, len(evidence.x)), evidence.x).log_abs()[:, 0]

    def _statuses(self, evidence: Evidence, integrates: bool) -> np.ndarray:
        counts = evidence.values.isnan().sum(0).cpu().numpy()
        statuses = np.where(
            counts == 0, _OBSERVED, np.where(counts == len(evidence.x), _INTEGRATED, _MIXED)
        )
        if evidence.layout.width:
            statuses[self.circuit.columns.states(torch.device("cpu")).numpy() > 0] = _MIXED
        if evidence.layout.has_box or not integrates:
            statuses[statuses == _INTEGRATED] = _MIXED
        return statuses.astype(np.uint8)

    def _marginal(self, statuses: np.ndarray, layout: Partial) -> Marginal:
        expression = self.circuit.expression

        def make(is_squared: bool, statuses: bytes, layout: Partial) -> Marginal:
            integrated, mixed = (
                frozenset(k for k in expression.num_states if statuses[k] == status)
                for status in (_INTEGRATED, _MIXED)
            )
            return Marginal(expression, is_squared, integrated, mixed, layout)

        cached = expression.memo(Marginal, lambda: functools.lru_cache(_MAX_PATTERNS)(make))
        return cached(self.is_squared, statuses.tobytes(), layout)

    def _mixed_work(self) -> int:
        """Return about how many multiply-adds a row takes if any variable may be missing."""
        ops = [node.op for node in self.circuit.expression.graph if isinstance(node.op, Einsum)]
        return sum(math.prod(op.sizes) * (2 * op.num_units if self.is_squared else 1) for op in ops)


def _impossible(row: int, evidence: Evidence) -> ValueError:
    return ValueError(
        f"The evidence in {name_row(row, evidence.batch)} has probability 0, so nothing can "
        "be conditioned on it. Drop that row, or observe less; `log_evidence` gives -inf for "
        "all such rows."
    )


def checked_total(log_total: Tensor) -> Tensor:
    """Return log Z, if the model can be normalised."""
    if log_total == -math.inf:
        raise ValueError(
            "The model's mass is 0 everywhere, so it has no probabilities. "
            "Look for a core or weight that is all zeros, or for terms that cancel."
        )
    return log_total
