"""Steps that read parameters and rows."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tn2circ.engine.simplify import Subcircuit
from tn2circ.engine.steps.base import Folds, Run, Step, Value, take
from tn2circ.graph.nodes import Density, Identity, Ones, Partial, Weight
from tn2circ.limits import chunks
from tn2circ.scaled import UnitScaled

_CACHED_VALUES = 2**18
_SMALL_GRADIENT = 2**15  # entries; below this, copying costs less than calls


@dataclass
class Load(Step):
    op: Weight

    def forward(self, run: Run, values: Sequence[Value]) -> Value:
        def load() -> Value:
            stack = run.snapshot.stack(self.op).reshape(self.num_folds, 1, -1)
            return run.tier.numbers.of_parameters(stack, run.tier.dtype)

        return run.snapshot.memo((self.op, run.tier), load)

    def collect(self, run: Run, adjoints: Sequence[tuple[Folds | None, Value]]) -> None:
        """Record the gradients that have arrived for some folds. Small ones go together."""
        folds, first = adjoints[0]
        every = torch.arange(self.num_folds, device=run.snapshot.device)
        if len(adjoints) > 1 and first.shape.numel() >= _SMALL_GRADIENT:
            for adjoint in adjoints:
                self.collect(run, [adjoint])
        elif (
            len(adjoints) == 1
            and folds is None
            and run.tier.dtype == run.snapshot.stack(self.op).dtype
        ):
            mantissa, factor = run.factored(first)  # one pass, where the matrices are large
            run.update(
                self.op, mantissa, lambda stack, g: stack.addcmul_(g.view(stack.shape), factor)
            )
        else:
            index = torch.cat([take(every, folds) for folds, _ in adjoints])
            parts = [adjoint for _, adjoint in adjoints]
            run.update_folds(self.op, index, run.plain(first.cat(parts) if parts[1:] else first))


@dataclass
class Constant(Step):
    op: Ones | Identity

    def forward(self, run: Run, values: Sequence[Value]) -> Value:
        like = {"dtype": run.tier.dtype, "device": run.snapshot.device}
        make: Any = torch.ones if isinstance(self.op, Ones) else torch.eye
        bits = make(self.op.num_units if isinstance(self.op, Ones) else self.op.size, **like)
        return run.tier.numbers.of_bits(bits.view(1, 1, -1).expand(self.num_folds, 1, -1))


@dataclass
class Indicate(Step):
    variables: Tensor

    def forward(self, run: Run, values: Sequence[Value]) -> Value:
        states = run.states(self.variables)[..., None]
        bits = states.new_zeros((*states.shape[:2], self.num_units), dtype=run.tier.dtype)
        return run.tier.numbers.of_bits(bits.scatter_(2, states, 1))


@dataclass
class Weigh(Step):
    """The weight that each row's evidence gives each state."""

    variables: Tensor
    evidence: Partial
    finds_shares: bool

    def forward(self, run: Run, values: Sequence[Value]) -> Value:
        is_allowed = self._is_allowed(run)
        if not self.evidence.width:
            return run.tier.numbers.of_bits(is_allowed.to(run.tier.dtype))
        weights = run.columns(_extra(self.variables, self.evidence, self.num_units)).mT
        return run.tier.numbers.of_units(UnitScaled.of(weights * is_allowed), run.tier.dtype)

    def backward(self, run: Run, values: Sequence[Value], result: Value, adjoint: Value) -> tuple:
        if self.finds_shares:
            run.shares.append((self.variables, run.share(adjoint, result), None))
        else:
            gradient = run.plain(adjoint).real.where(self._is_allowed(run), 0)
            columns = _extra(self.variables, self.evidence, self.num_units).flatten()
            run.x_gradients.append((columns, gradient.transpose(0, 1).flatten(1)))
        return ()

    def _is_allowed(self, run: Run) -> Tensor:
        values = run.columns(self.variables)[..., None]
        return (values == torch.arange(self.num_units, device=values.device)) | values.isnan()


@dataclass
class Evaluate(Step):
    """Continuous leaves, or their integrals. A fold with several variables is their product."""

    op: Density
    variables: Tensor
    parameters: tuple[tuple[Weight, Tensor], ...]
    finds_shares: bool

    def forward(self, run: Run, values: Sequence[Value]) -> Value:
        inputs, count = self._inputs(run), len(self.variables) // self.num_folds
        size = self.num_folds * len(run.x) * self.num_units
        total = None
        for part in chunks(count, 32 * size, _CACHED_VALUES // size):
            own = [t.unflatten(0, (-1, count))[:, part].flatten(0, 1) for t in inputs]
            logs = self._log_values(own).unflatten(0, (self.num_folds, -1))
            logs = logs.sum(1) if logs.shape[1] > 1 else logs[:, 0]
            total = logs if total is None else total.add_(logs)
        return run.tier.numbers.of_log(total, run.tier.dtype)  # type: ignore[arg-type]

    def backward(self, run: Run, values: Sequence[Value], result: Value, adjoint: Value) -> tuple:
        shares, inputs = run.share(adjoint, result), self._inputs(run)
        if self.finds_shares:
            product = self.op.family.product(self._members(inputs))[1]
            moments = torch.broadcast_tensors(product.mean, product.variance)
            run.shares.append((self.variables, shares, [part.flatten(2) for part in moments]))
            return ()
        count = len(self.variables) // self.num_folds
        numbers = torch.arange(len(self.variables), device=shares.device).view(-1, count)
        for part in chunks(count, 64 * shares.numel()):
            self._differentiate(run, inputs, numbers[:, part].flatten(), shares)
        return ()

    def _differentiate(
        self, run: Run, inputs: list[Tensor], chosen: Tensor, shares: Tensor
    ) -> None:
        with torch.enable_grad():
            inputs = [tensor[chosen].requires_grad_() for tensor in inputs]
            logs = self._log_values(inputs).unflatten(0, (self.num_folds, -1))
        if not logs.requires_grad:  # the integral of one density is a constant
            return
        seed = shares.to(logs.dtype)[:, None].expand(logs.shape)
        gradients = torch.autograd.grad(logs, inputs, seed, materialize_grads=True)
        for (op, index), gradient in zip(self.parameters, gradients, strict=False):
            run.update_folds(op, index[chosen], gradient)
        for columns, gradient in zip(
            self._columns(), gradients[len(self.parameters) :], strict=True
        ):
            run.x_gradients.append((columns[chosen], gradient[..., 0].T))

    def _columns(self) -> list[Tensor]:
        """Return the columns of x that hold the value, and then any interval's ends."""
        evidence = self.op.evidence
        if evidence and evidence.has_box:
            return [self.variables, *_extra(self.variables, evidence, 2).T]
        return [self.variables] if self.has_rows else []

    def _inputs(self, run: Run) -> list[Tensor]:
        inputs = [run.snapshot.stack(op)[index] for op, index in self.parameters]
        inputs += [run.columns(columns)[..., None] for columns in self._columns()]
        return [tensor.to(run.tier.dtype.to_real()) for tensor in inputs]

    def _members(self, inputs: list[Tensor]) -> list[list[Tensor]]:
        """Return each member's parameters, with an axis of its own for its units."""
        axes, count = range(len(self.op.widths)), len(self.parameters) // len(self.op.widths)
        shapes = [[-1 if other == axis else 1 for other in axes] for axis in axes]
        return [
            [p.unflatten(2, shapes[k]) for p in inputs[k * count : (k + 1) * count]] for k in axes
        ]

    def _log_values(self, inputs: list[Tensor]) -> Tensor:
        family, members = self.op.family, self._members(inputs)
        if self.op.is_integrated:
            return family.product(members)[0].flatten(2)
        x, *ends = (t.unflatten(2, [1] * len(members)) for t in inputs[len(self.parameters) :])
        is_missing = x.isnan()
        terms = [family.log_values(x.masked_fill(is_missing, 0), member) for member in members]
        total = sum(terms[1:], terms[0])
        if self.op.evidence:
            integral, product = family.product(members)
            if ends:
                integral = integral + family.log_interval(product, *ends)
            total = integral.where(is_missing, total)
        return total.flatten(2)


@dataclass
class Delegate(Step):
    op: Subcircuit

    @property
    def num_operations(self) -> int:
        return self.op.num_sites * self.num_units**2

    def forward(self, run: Run, values: Sequence[Value]) -> Value:
        outputs = self.op.start(run.snapshot, run.x).forward()
        return run.tier.numbers.of_units(outputs[None], run.tier.dtype)

    def backward(self, run: Run, values: Sequence[Value], result: Value, adjoint: Value) -> tuple:
        exact, is_doubtful = adjoint.to_units()
        run.doubts.append(is_doubtful.any())
        run.updates.append(functools.partial(self.op.start(run.snapshot, run.x).backward, exact[0]))
        return ()


def _extra(variables: Tensor, evidence: Partial, count: int) -> Tensor:
    """Return the first `count` of each variable's further columns, as (fold, count)."""
    offsets = torch.arange(count, device=variables.device)
    return evidence.first + evidence.width * variables[:, None] + offsets
