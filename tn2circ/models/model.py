"""What every model does with its unnormalised mass."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tn2circ.arrays import ArrayLike, as_count
from tn2circ.circuit import Circuit
from tn2circ.convert.sources import Source, to_circuit
from tn2circ.engine.evaluate import evaluate
from tn2circ.errors import format_variables
from tn2circ.graph.expressions import Expression, Integral
from tn2circ.limits import check_size
from tn2circ.scaled import UnitScaled


class Model(nn.Module):
    """The distribution p(x) = mass(x) / Z.

    Attributes:
        circuit: the circuit inside, whose parameters the model shares.
    """

    circuit: Circuit
    _sampler: Any

    def __init__(self, circuit: Circuit, mass: Expression) -> None:
        super().__init__()
        self.circuit = circuit
        self._mass, self._total = mass, Integral(mass, circuit.scope)

    @property
    def mass(self) -> Circuit:
        """The unnormalised density, as a circuit that shares the model's parameters."""
        raise NotImplementedError

    def as_source(self) -> Circuit:
        return self.circuit

    def forward(self, x: ArrayLike) -> Tensor:
        """Return `log_prob(x)`."""
        return self.log_prob(x)

    def log_partition(self) -> Tensor:
        """Return log Z of the circuit as given; -inf if the mass is 0 everywhere."""
        log_scale = (
            self.circuit.log_scale * self._mass.powers[0] / self.circuit.expression.powers[0]
        )
        return (self._log_total() + log_scale).to(self.circuit.dtype.to_real())

    def log_prob(self, x: ArrayLike) -> Tensor:
        """Return log p(x) for rows (*batch, variable), as (*batch,).

        It is differentiable. A row of probability 0 gives -inf, and a gradient of 0.
        """
        circuit = self.circuit
        rows, batch = circuit.check_rows(x)
        values, total = evaluate([circuit.expression, self._total], circuit.storage, rows)
        log_total = _checked(total.log_abs())[0]
        log_probs = (self._log_mass(values) - log_total).expand(len(rows))
        return log_probs.reshape(batch).to(circuit.dtype.to_real())

    @torch.no_grad()
    def sample(
        self, sample_shape: int | Sequence[int] = (), *, generator: torch.Generator | None = None
    ) -> Tensor:
        """Return exact, independent draws as int64, of shape (*sample_shape, variable).

        A column that is outside the circuit's scope holds 0.
        """
        sizes = sample_shape if isinstance(sample_shape, Iterable) else [sample_shape]
        shape = [as_count(size, "Each size in sample_shape", minimum=0) for size in sizes]
        circuit, width = self.circuit, self.circuit.columns.count
        if continuous := [k for k, count in circuit.expression.num_states.items() if not count]:
            raise ValueError(
                f"Sampling needs discrete variables, but {format_variables(continuous)} are "
                "continuous."
            )
        check_size("This many samples", [*shape, width], 8, "Draw them in several calls.")
        _checked(self._log_total())
        samples = torch.zeros(math.prod(shape), width, dtype=torch.long, device=circuit.device)
        if len(samples) and circuit.scope:
            snapshot, expression = circuit.snapshot(), circuit.expression
            key = (self._sampler, expression)
            with torch.autocast(circuit.device.type, enabled=False):
                sampler = snapshot.memo(key, lambda: self._sampler(expression, snapshot))
                sampler.fill(samples, snapshot, generator)
        return samples.view(*shape, width)

    def _log_mass(self, values: UnitScaled) -> Tensor:
        """Return the log of the mass of each row, given the circuit's outputs."""
        raise NotImplementedError

    def _log_total(self) -> Tensor:
        no_rows = torch.empty(1, 0, device=self.circuit.device)
        return evaluate([self._total], self.circuit.storage, no_rows)[0].log_abs()[0, 0]


def circuit_of(source: Source, kind: type[Model]) -> Circuit:
    """Return the circuit of a source, which may not be another kind of model."""
    if isinstance(source, Model) and not isinstance(source, kind):
        raise TypeError(
            f"A {type(source).__name__} model would become another distribution as a "
            f"{kind.__name__}. Use it as it is, or pass `p.circuit` if that is what you mean."
        )
    return to_circuit(source)


def _checked(log_total: Tensor) -> Tensor:
    if log_total == -math.inf:
        raise ValueError(
            "The model's mass is 0 everywhere, so it has no probabilities. "
            "Look for a core or weight that is all zeros, or for terms that cancel."
        )
    return log_total
