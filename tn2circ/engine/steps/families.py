"""Steps that compute leaves by their family's formulas, which torch differentiates."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tn2circ.engine.seeds import pull_back
from tn2circ.engine.steps.base import Run, Step, Value, extra_columns
from tn2circ.graph.nodes import Density, Weight
from tn2circ.leaves.base import Integrand
from tn2circ.leaves.table import Formula
from tn2circ.limits import chunks

_CACHED_VALUES = 2**18

Parameters = tuple[tuple[Weight, Tensor], ...]  # each one's stored matrices, and which of them


@dataclass
class Tabulate(Step):
    family: Formula
    parameters: Parameters

    def forward(self, run: Run, values: Sequence[Value]) -> Value:
        return run.tier.numbers.of_log(self._log_tables(self._inputs(run)), run.tier.dtype)

    def backward(self, run: Run, values: Sequence[Value], result: Value, adjoint: Value) -> tuple:
        with torch.enable_grad():
            inputs = [tensor.requires_grad_() for tensor in self._inputs(run)]
            logs = self._log_tables(inputs)
        gradients = pull_back(logs, inputs, run.share(adjoint, result))
        for (op, index), gradient in zip(self.parameters, gradients, strict=True):
            run.update_folds(op, index, gradient)
        return ()

    def _inputs(self, run: Run) -> list[Tensor]:
        return [run.snapshot.stack(op)[index].double() for op, index in self.parameters]

    def _log_tables(self, inputs: list[Tensor]) -> Tensor:
        return self.family.log_table(inputs).view(self.num_folds, 1, -1)


@dataclass
class Evaluate(Step):
    """Continuous leaves, or their integrals. A fold with several variables is their product."""

    op: Density
    variables: Tensor
    parameters: Parameters
    constants: Tensor
    finds_shares: bool

    def forward(self, run: Run, values: Sequence[Value]) -> Value:
        inputs, count = self._inputs(run), len(self.variables) // self.num_folds
        if not self.op.integrand.is_log:
            return run.tier.numbers.of_parameters(self._values(run, inputs), run.tier.dtype)
        size, total = self.num_folds * len(run.x) * self.num_units, self._joint(run, inputs)
        for part in chunks(count, 32 * size, _CACHED_VALUES // size) if total is None else ():
            own = [t.unflatten(0, (-1, count))[:, part].flatten(0, 1) for t in inputs]
            logs = self._values(run, own).unflatten(0, (self.num_folds, -1))
            logs = logs.sum(1) if logs.shape[1] > 1 else logs[:, 0]
            total = logs if total is None else total + logs
        return run.tier.numbers.of_log(total, run.tier.dtype)  # type: ignore[arg-type]

    def backward(self, run: Run, values: Sequence[Value], result: Value, adjoint: Value) -> tuple:
        if not (self.finds_shares or self.parameters or (run.wants_x and self._columns())):
            return ()
        is_log, inputs = self.op.integrand.is_log, self._inputs(run)
        seeds = run.share(adjoint, result) if is_log else run.plain(adjoint).real
        if self.finds_shares:
            run.shares.append((self.variables, seeds, self._integrand(run, inputs).moments()))
            return ()
        count = len(self.variables) // self.num_folds
        numbers = torch.arange(len(self.variables), device=seeds.device).view(-1, count)
        is_joint = self._joint(run, [*inputs[:-1], inputs[-1][:, :0]]) is not None
        for part in chunks(count, 0 if is_joint else 64 * seeds.numel()):
            self._differentiate(run, inputs, numbers[:, part].flatten(), seeds)
        return ()

    def _differentiate(self, run: Run, inputs: list[Tensor], chosen: Tensor, seeds: Tensor) -> None:
        columns = self._columns() if run.wants_x else []
        with torch.enable_grad():
            inputs = [tensor[chosen] for tensor in inputs]
            wanted = [
                t.requires_grad_() for t in inputs[1 : 1 + len(self.parameters) + len(columns)]
            ]
            values = self._joint(run, inputs)
            values = self._values(run, inputs) if values is None else values
            values = values.unflatten(0, (self.num_folds, -1))
        if not values.requires_grad:  # the integral of one density is a constant
            return
        gradients = pull_back(values, wanted, seeds[:, None])
        for (op, index), gradient in zip(self.parameters, gradients, strict=False):
            run.update_folds(op, index[chosen], gradient)
        for own, gradient in zip(columns, gradients[len(self.parameters) :], strict=True):
            run.x_gradients.append((own[chosen], gradient[..., 0].T))

    def _columns(self) -> list[Tensor]:
        """Return the columns of x that hold the value, and then any interval's ends."""
        evidence = self.op.evidence
        if evidence and evidence.has_box:
            return [self.variables, *extra_columns(self.variables, evidence, 2).T]
        return [] if self.op.is_integrated else [self.variables]

    def _inputs(self, run: Run) -> list[Tensor]:
        """Return the constants, the parameters, and the columns of x."""
        dtype = run.tier.dtype.to_real() if self.op.integrand.is_log else torch.float64
        inputs = [run.snapshot.stack(op)[index] for op, index in self.parameters]
        inputs += [run.columns(columns)[..., None] for columns in self._columns()]
        return [self.constants, *(tensor.to(dtype) for tensor in inputs)]

    def _integrand(self, run: Run, inputs: list[Tensor]) -> Integrand:
        parameters = inputs[1 : 1 + len(self.parameters)]
        return self.op.integrand(self.op.families, parameters, inputs[0], run.snapshot.dtype)

    def _joint(self, run: Run, inputs: list[Tensor]) -> Tensor | None:
        """Return the logarithm of each fold's product, if the family has a short way to it."""
        if (count := len(inputs[0]) // self.num_folds) == 1:
            return None
        return self._integrand(run, inputs).log_products(inputs[-1], count)

    def _values(self, run: Run, inputs: list[Tensor]) -> Tensor:
        integrand = self._integrand(run, inputs)
        if self.op.is_integrated:
            return integrand.integral()
        x, *ends = inputs[1 + len(self.parameters) :]
        if not self.op.evidence:
            return integrand.at(x)
        is_missing = x.isnan()
        return integrand.integral(*ends).where(
            is_missing, integrand.at(x.masked_fill(is_missing, 0))
        )
