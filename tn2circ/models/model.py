"""The queries that every model answers."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tn2circ.arrays import ArrayLike, as_count, as_tensor, is_sequence
from tn2circ.circuit import Circuit
from tn2circ.circuit.batches import in_parts, is_read_in_place
from tn2circ.circuit.operators import check_variables
from tn2circ.convert.sources import Source, to_circuit
from tn2circ.engine.jobs import Job
from tn2circ.engine.report import Report, describe
from tn2circ.errors import IntractableError
from tn2circ.limits import check_size, computing_on, uncompiled
from tn2circ.models import completions, probabilities
from tn2circ.models.evidence import Evidence, read_evidence
from tn2circ.models.masses import Masses, checked_total
from tn2circ.models.search import MAX_WORK
from tn2circ.models.signs import monotone_parts


class Model(nn.Module):
    """The distribution p(x) = mass(x) / Z.

    Queries take evidence in three arguments, whose batch axes broadcast.

    - `x`, (*batch, variable), holds values, with NaN for a missing one.
    - `observed` is a boolean mask on `x`. Any other entry is missing, whatever it holds.
    - `weights`, (*batch, variable, max states), is soft evidence: a factor of 0 or more
      on each state of each discrete variable.

    Conditioning on evidence of probability 0 raises `ValueError`, which names the row.

    Attributes:
        circuit: the circuit inside, whose parameters the model shares.
    """

    circuit: Circuit

    def __init__(self, masses: Masses) -> None:
        super().__init__()
        self.circuit, self.masses = masses.circuit, masses

    @property
    def mass(self) -> Circuit:
        """The unnormalised density, as a circuit that shares the model's parameters."""
        return self.masses.mass_circuit

    def _keep(self, **parts: nn.Module) -> None:
        """Set attributes that are no submodules, because `circuit` already has their parameters."""
        vars(self).update(parts)

    def as_source(self) -> Circuit:
        raise TypeError(
            f"A {type(self).__name__} model is no single amplitude or circuit to convert. "
            "For its unnormalised density, pass `p.mass`."
        )

    def constrain(self, circuit: Circuit) -> "Constrained":
        """Return the model proportional to p(x) circuit(x), which shares the parameters of both.

        The circuit is compatible with this one, and either monotone with one output or made of
        squares. Like `Monotone`, this makes a monotone one read its weights through `abs`.
        """
        return Constrained(self, circuit)

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        """Return `log_prob` of the same arguments."""
        return self.log_prob(*args, **kwargs)

    @uncompiled
    def log_partition(self) -> Tensor:
        """Return log Z of the circuit as given; -inf if the mass is 0 everywhere."""
        log_scale = self.circuit.log_scale * (1 + self.masses.is_squared)
        return self._real(self.masses.log_total() + log_scale)

    @uncompiled
    def log_prob(
        self,
        x: ArrayLike,
        observed: ArrayLike = None,
        *,
        given: ArrayLike = None,
        weights: ArrayLike = None,
    ) -> Tensor:
        """Return the log probability of each row's observed entries, as (*batch,).

        It is conditional on the observed entries that the mask `given` marks, and on any
        `weights`. It is differentiable. A row of probability 0 gives -inf, and a gradient of 0.
        """
        x = self.circuit.columns.shaped(x)
        if observed is given is weights is None and is_read_in_place(x, self.circuit.device):
            return self._log_prob(x, None, None, None)[0]
        arrays = [(x, 1), *_optional(observed=observed, given=given, weights=weights)]
        return in_parts(self._log_prob, self.circuit.device, arrays)[0]

    @uncompiled
    def log_evidence(
        self, x: ArrayLike = None, observed: ArrayLike = None, *, weights: ArrayLike = None
    ) -> Tensor:
        """Return the log of the sum, over a row's completions, of p times their weights.

        It is differentiable by the weights and the parameters, and -inf for impossible evidence.
        """

        def query(evidence: Evidence) -> list[Tensor]:
            return [self.masses.log_masses(evidence) - checked_total(self.masses.log_total())]

        return self._answer(query, x, observed, weights)[0]

    @uncompiled
    def log_box_prob(
        self,
        low: ArrayLike,
        high: ArrayLike,
        x: ArrayLike = None,
        observed: ArrayLike = None,
        *,
        weights: ArrayLike = None,
    ) -> Tensor:
        """Return the log probability that low <= X <= high in every variable, given any evidence.

        The bounds are (*batch, variable), and may be infinite. It is differentiable.
        """

        def query(low: Tensor, high: Tensor, *known: Any) -> tuple[Tensor]:
            x, observed, weights = known
            bounds = probabilities.read_box(self.circuit, low, high)
            evidence = read_evidence(self.circuit, x, observed, weights, bounds.shape[:-2])
            log_probs = probabilities.log_box(self.masses, evidence, bounds)
            return (self._real(log_probs.reshape(evidence.batch)),)

        ends = [(as_tensor(low, "low"), 1), (as_tensor(high, "high"), 1)]
        known = _optional(x=x, observed=observed, weights=weights)
        return in_parts(query, self.circuit.device, [*ends, *known], work_size=self._table_size)[0]

    @uncompiled
    def marginal(
        self,
        variables: Iterable[int] | int,
        x: ArrayLike = None,
        observed: ArrayLike = None,
        *,
        weights: ArrayLike = None,
    ) -> Tensor:
        """Return the joint table of some discrete variables, (*batch, *states), in their order.

        It is conditional on any evidence, and differentiable. Each entry costs one row.
        """
        chosen = check_variables(self.circuit, variables)
        size = math.prod([self.circuit.expression.num_states[variable] for variable in chosen])

        def query(evidence: Evidence) -> list[Tensor]:
            return [probabilities.table(self.masses, evidence, chosen)]

        return self._answer(query, x, observed, weights, size)[0]

    @uncompiled
    @torch.no_grad()
    def marginals(
        self, x: ArrayLike = None, observed: ArrayLike = None, *, weights: ArrayLike = None
    ) -> Tensor:
        """Return every discrete variable's posterior, as (*batch, variable, max states).

        It is padded with zeros, one-hot where observed, and zero for any other variable.
        One upward and one downward pass give it, without gradients.
        """

        def query(evidence: Evidence) -> list[Tensor]:
            return [probabilities.posteriors(self.masses, evidence).probabilities]

        return self._answer(query, x, observed, weights, self._table_size)[0]

    @uncompiled
    @torch.no_grad()
    def moments(
        self, x: ArrayLike = None, observed: ArrayLike = None, *, weights: ArrayLike = None
    ) -> tuple[Tensor, Tensor]:
        """Return every variable's posterior mean and variance, each (*batch, variable).

        They come from the same two passes as `marginals`.
        """
        query = functools.partial(probabilities.moments, self.masses)
        sizes = 2 * self.circuit.columns.count, self._table_size
        means, variances = self._answer(query, x, observed, weights, *sizes)
        return means, variances

    @uncompiled
    def sample(
        self,
        sample_shape: int | Sequence[int] = (),
        x: ArrayLike = None,
        observed: ArrayLike = None,
        *,
        weights: ArrayLike = None,
        generator: torch.Generator | None = None,
        return_log_prob: bool = False,
    ) -> Any:
        """Return exact, independent draws given any evidence, as (*sample_shape, *batch, variable).

        They are int64, or real if some variable is continuous. Observed entries are copied,
        and a column outside the circuit's scope holds 0. With `return_log_prob`, the result
        is (draws, their differentiable log probabilities given the evidence).
        """
        sizes: Any = sample_shape if is_sequence(sample_shape) else [sample_shape]
        shape = [as_count(size, "Each size in sample_shape", minimum=0) for size in sizes]
        evidence = self._read(x, observed, weights)
        shape += evidence.batch
        check_size(
            "This many samples", [*shape, evidence.layout.first], 8, "Draw them in several calls."
        )
        count = math.prod(shape[: len(sizes)])
        samples = completions.sample(self.masses, evidence, count, generator)
        draws = samples.view(*shape, evidence.layout.first)
        if not return_log_prob:
            return draws
        log_probs = probabilities.log_completions(self.masses, evidence, samples)
        return draws, self._real(log_probs.reshape(shape))

    @uncompiled
    def mode(
        self,
        x: ArrayLike = None,
        observed: ArrayLike = None,
        *,
        weights: ArrayLike = None,
        max_work: int = MAX_WORK,
    ) -> Tensor:
        """Return the exact most probable completion of each row, as (*batch, variable).

        The variables that it completes must be discrete. A deterministic circuit with one
        output takes one pass. Any other is searched, as in `most_probable`.
        """
        evidence = self._read(x, observed, weights)
        best = completions.most_probable(self.masses, evidence, 1, max_work)
        return best.reshape(*evidence.batch, evidence.layout.first)

    @uncompiled
    def most_probable(
        self,
        k: int,
        x: ArrayLike = None,
        observed: ArrayLike = None,
        *,
        weights: ArrayLike = None,
        max_work: int = MAX_WORK,
    ) -> tuple[Tensor, Tensor]:
        """Return the exact k most probable completions, best first, and their log probabilities.

        They are (*batch, k, variable) and (*batch, k), given the evidence. The search suits
        peaked distributions on tens of variables. It raises `IntractableError` once a row has
        taken `max_work` steps, each one variable of one partial row that it evaluates.
        """
        evidence, k = self._read(x, observed, weights), as_count(k, "k")
        best = completions.most_probable(self.masses, evidence, k, max_work)
        log_probs = probabilities.log_completions(self.masses, evidence, best.transpose(0, 1))
        shape = (*evidence.batch, k)
        return best.reshape(*shape, evidence.layout.first), self._real(log_probs.T.reshape(shape))

    def plan(self, batch_size: int, observed: ArrayLike = None) -> Report:
        """Return the contractions, operations and peak memory of `log_prob`, to be printed.

        `observed` is a mask (variable,), or (row, variable) for some typical rows.
        """
        circuit, batch_size = self.circuit, as_count(batch_size, "batch_size")
        mask = as_tensor(True if observed is None else observed, "observed")
        x = torch.zeros(max((circuit.columns.count, *mask.shape[-1:])), device=circuit.device)
        evidence, expression = self._read(x, observed, None), circuit.expression
        if evidence.x.isnan().any():
            expression = self.masses.cheapest(evidence, batch_size)
        elif expression.hidden:
            expression = self.masses.mass
        snapshot = circuit.snapshot()
        with computing_on(circuit.device):
            return describe(Job(expression, snapshot, evidence.x[:1]), snapshot, batch_size)

    @property
    def _table_size(self) -> int:
        """The entries of a row's (variable, max states)."""
        return self.circuit.columns.count * max([1, *self.circuit.expression.num_states.values()])

    def _log_prob(
        self, x: Tensor, observed: Tensor | None, given: Tensor | None, weights: Tensor | None
    ) -> tuple[Tensor]:
        if observed is given is weights is None and not (x.is_floating_point() and x.sum().isnan()):
            rows, batch = self.circuit.check_rows(x)
            log_masses, log_total = self.masses.log_complete(rows)
            log_probs = log_masses - checked_total(log_total)
        else:
            arguments = self.masses, x, observed, given, weights
            log_probs, batch = probabilities.log_conditional(*arguments)
        return (self._real(log_probs.reshape(batch)),)

    def _answer(
        self,
        query: Callable[[Evidence], list[Tensor]],
        x: ArrayLike,
        observed: ArrayLike,
        weights: ArrayLike,
        *sizes: int,
    ) -> tuple[Tensor, ...]:
        """Return a query's results for each row of evidence, in the caller's batch shape."""

        def answer(*known: Tensor | None) -> tuple[Tensor, ...]:
            results = query(evidence := self._read(*known))
            return tuple([self._real(t.reshape((*evidence.batch, *t.shape[1:]))) for t in results])

        x = None if x is None else self.circuit.columns.shaped(x)
        known = _optional(x=x, observed=observed, weights=weights)
        return in_parts(answer, self.circuit.device, known, *sizes)

    def _read(self, x: ArrayLike, observed: ArrayLike, weights: ArrayLike) -> Evidence:
        return read_evidence(self.circuit, x, observed, weights)

    def _real(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.circuit.dtype.to_real())


def _optional(**arrays: ArrayLike) -> list[tuple[Tensor | None, int]]:
    """Return evidence as `in_parts` takes it."""
    return [
        (None if array is None else as_tensor(array, name), 1 + (name == "weights"))
        for name, array in arrays.items()
    ]


class Constrained(Model):
    """The result of `model.constrain(constraint)`. Its `circuit` is its mass."""

    model: Model
    constraint: Circuit

    def __init__(self, model: Model, constraint: Circuit) -> None:
        if not isinstance(constraint, Circuit):
            raise TypeError(
                f"`constrain` takes a circuit, not a {type(constraint).__name__}. Use "
                "`to_circuit` on a non-negative network, or `p.mass` of a model."
            )
        monotone = monotone_parts(constraint, "A constraint", "Pass `square(circuit)` instead.")
        try:
            masses = model.masses.constrained(constraint)
        except IntractableError as error:
            raise IntractableError(
                f"The model is `a` here, and the constraint `b`. {error} The functions of "
                "`tn2circ.logic` take `tree=p.circuit.tree`."
            ) from None
        with torch.no_grad():
            if masses.log_total() == -math.inf:
                checked_total(model.masses.log_total())
                raise ValueError(
                    "The constraint is 0 wherever the model has mass, so it is unsatisfiable. "
                    "Loosen it, or start from a model that gives some allowed row a probability."
                )
        for part in monotone:
            part.keep_non_negative()
        super().__init__(masses)
        self._keep(model=model, constraint=constraint)


def circuit_of(source: Source, kind: type[Model]) -> Circuit:
    """Return the circuit of a source, which may not be another kind of model."""
    circuit = to_circuit(source)
    if isinstance(source, Model) and not isinstance(source, kind):
        raise TypeError(
            f"A {type(source).__name__} model would become another distribution as a "
            f"{kind.__name__}. Use it as it is, or pass `p.circuit` if that is what you mean."
        )
    return circuit
