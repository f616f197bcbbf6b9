"""Steps that read parameters and rows."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tn2circ.engine.simplify import Subcircuit
from tn2circ.engine.steps.base import Folds, Run, Step, Value, extra_columns, take
from tn2circ.graph.nodes import Identity, Ones, Partial, Scale, Weight
from tn2circ.scaled import RowScaled, UnitScaled
from tn2circ.scaled.floats import scale

_LARGE_STACK = 2**20  # entries
_SMALL_GRADIENT = 2**15  # entries; below this, copying costs less than calls


@dataclass
class Load(Step):
    op: Weight

    def forward(self, run: Run, values: Sequence[Value]) -> Value:
        return load(run, self.op)

    def collect(self, run: Run, adjoints: Sequence[tuple[Folds | None, Value]]) -> bool:
        folds, first = adjoints[0]
        if len(adjoints) > 1 and first.shape.numel() >= _SMALL_GRADIENT:
            for adjoint in adjoints:
                self.collect(run, [adjoint])
        elif len(adjoints) == 1 and not isinstance(folds, Tensor):
            mantissa, factor = run.factored(first)  # one pass, where the matrices are large
            if mantissa.dtype != run.snapshot.stack(self.op).dtype:
                mantissa, factor = scale(mantissa, factor), factor.new_ones(())
            run.update(self.op, mantissa, functools.partial(_add_folds, folds, factor))
        else:  # small ones go together
            every = torch.arange(self.num_folds, device=run.snapshot.device)
            index = torch.cat([take(every, folds) for folds, _ in adjoints])
            parts = [adjoint for _, adjoint in adjoints]
            run.update_folds(self.op, index, run.plain(first.cat(parts) if parts[1:] else first))
        return True


def load(run: Run, op: Weight) -> Value:
    """Return all matrices of `op` as (matrix, 1, entry), measured once for these parameters."""

    def measure(dtype: torch.dtype | None) -> Value:
        stack = run.snapshot.stack(op).flatten(1)[:, None]
        return run.tier.numbers.of_parameters(stack, dtype or stack.dtype)

    # Large matrices stay as they are stored, and each step widens the few that it reads.
    is_large = run.snapshot.block(op).shape[0] * op.num_units > _LARGE_STACK
    if is_large and run.tier.numbers is RowScaled and run.x.is_cpu:
        stored = run.snapshot.memo(op, lambda: measure(None))
        if stored.marks is None or stored.mantissa.dtype == run.tier.dtype:
            return stored
    return run.snapshot.memo((op, run.tier), lambda: measure(run.tier.dtype))


def _add_folds(folds: slice | None, factor: Tensor, stack: Tensor, gradient: Tensor) -> None:
    part = take(stack, folds)
    part.addcmul_(gradient.view(part.shape), factor)


@dataclass
class Constant(Step):
    op: Ones | Identity | Scale

    def forward(self, run: Run, values: Sequence[Value]) -> Value:
        if isinstance(self.op, Scale):
            pairs = zip(self.op.powers, run.snapshot.log_scales[self.op.store :], strict=False)
            total = math.fsum(power * log_scale for power, log_scale in pairs)
            logs = run.x.new_full((self.num_folds, 1, 1), total, dtype=torch.float64)
            return run.tier.numbers.of_log(logs, run.tier.dtype)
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
        weights = run.columns(extra_columns(self.variables, self.evidence, self.num_units)).mT
        return run.tier.numbers.of_units(UnitScaled.of(weights * is_allowed), run.tier.dtype)

    def backward(self, run: Run, values: Sequence[Value], result: Value, adjoint: Value) -> tuple:
        if self.finds_shares:
            run.shares.append((self.variables, run.share(adjoint, result), None))
        elif run.wants_x:
            gradient = run.plain(adjoint).real.where(self._is_allowed(run), 0)
            columns = extra_columns(self.variables, self.evidence, self.num_units).flatten()
            run.x_gradients.append((columns, gradient.transpose(0, 1).flatten(1)))
        return ()

    def _is_allowed(self, run: Run) -> Tensor:
        values = run.columns(self.variables)[..., None]
        return (values == torch.arange(self.num_units, device=values.device)) | values.isnan()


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
