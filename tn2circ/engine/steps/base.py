"""What all steps share: their operands, and the run that they are part of."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tn2circ.engine.store import Snapshot
from tn2circ.graph.nodes import Partial, Weight
from tn2circ.scaled import Pairing, RowScaled, UnitScaled
from tn2circ.scaled.floats import add_at_, scale

Value = Any  # a RowScaled or a UnitScaled, whichever the tier uses; (fold, row, unit)
Folds = slice | Tensor


class Tier(NamedTuple):
    """An arithmetic and a dtype in which to run a plan."""

    numbers: type[RowScaled] | type[UnitScaled]
    dtype: torch.dtype

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize + 8 * (self.numbers is UnitScaled)


@dataclass
class Run:
    """What steps read, and where their adjoints put the gradients that they find."""

    snapshot: Snapshot
    tier: Tier
    x: Tensor
    wants_x: bool = False  # its gradient
    hands_over: bool = False  # costly results, to a downward pass in single precision
    # Each adds to gradients like the snapshot's flats, once its block has proved sound.
    updates: list[Callable[[Sequence[Tensor]], object]] = field(default_factory=list)
    x_gradients: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    shares: list[tuple[Tensor, Tensor, Sequence[Tensor] | None]] = field(default_factory=list)
    doubts: list[Tensor] = field(default_factory=list)
    notes: dict[object, Any] = field(default_factory=dict)  # for effects

    def forget(self) -> None:
        """Drop what the downward pass has found so far."""
        self.updates, self.x_gradients, self.shares, self.doubts = [], [], [], []

    def columns(self, variables: Tensor) -> Tensor:
        return self.x.T[variables]  # (fold, row)

    def states(self, variables: Tensor) -> Tensor:
        """Return (fold, row) states, with 0 for a missing one."""
        columns = self.columns(variables)
        return columns.nan_to_num_().long() if columns.is_floating_point() else columns.long()

    def share(self, adjoint: Value, value: Value) -> Tensor:
        """Return the adjoint of the logarithm of real values."""
        elementwise = Pairing((0,), (0,), (0,), (value.shape[2],))
        return self.plain(adjoint.contract(value, elementwise)).real

    def plain(self, adjoint: Value) -> Tensor:
        return scale(*self.factored(adjoint))

    def factored(self, adjoint: Value) -> tuple[Tensor, Tensor]:
        mantissa, factor, is_doubtful = adjoint.to_gradient()
        self.doubts.append(is_doubtful)
        return mantissa, factor

    def update(self, op: Weight, gradient: Tensor, add: Callable[[Tensor, Tensor], object]) -> None:
        """Later, `add` a gradient to the stack of those of `op`, in that stack's dtype."""

        def apply(gradients: Sequence[Tensor]) -> None:
            stack = snapshot.stack(op, gradients)
            add(stack, (gradient if stack.is_complex() else gradient.real).to(stack.dtype))

        snapshot = self.snapshot  # a reference to the run itself would delay freeing it
        self.updates.append(apply)

    def update_folds(self, op: Weight, index: Tensor, gradient: Tensor) -> None:
        self.update(
            op, gradient, lambda stack, g: add_at_(stack, index, g.view(-1, *stack.shape[1:]))
        )


def extra_columns(variables: Tensor, evidence: Partial, count: int) -> Tensor:
    """Return the first `count` of each variable's further columns, as (fold, count)."""
    offsets = torch.arange(count, device=variables.device)
    return evidence.first + evidence.width * variables[:, None] + offsets


class Piece(NamedTuple):
    """Some folds of an earlier step, and their places among the folds of an operand."""

    step: int
    folds: Folds | None  # None for all, in order
    places: Folds | None


class Source(NamedTuple):
    """One operand of a step, collected from earlier steps."""

    pieces: tuple[Piece, ...]
    order: Tensor | None = None  # of the concatenated pieces
    is_conjugated: bool = False

    def read(self, run: Run, values: Sequence[Value]) -> Value:
        (step, folds, _), *others = self.pieces
        value = (values[step] if folds is None else values[step][folds]).to(dtype := run.tier.dtype)
        if others:
            parts = [value, *[take(values[step], folds).to(dtype) for step, folds, _ in others]]
            value = take(value.cat(parts), self.order)
        return value.conj() if self.is_conjugated else value


def take(value: Value, folds: Folds | None) -> Value:
    return value if folds is None else value[folds]


@dataclass
class Step:
    num_folds: int
    num_units: int
    has_rows: bool
    has_gradient: bool
    sources: tuple[Source, ...]
    fan_in: int = field(default=1, kw_only=True)  # messages in the widest product that reads it

    @property
    def num_operations(self) -> int:
        """Multiply-adds, for each row if it has rows."""
        return self.num_folds * self.num_units

    def forward(self, run: Run, values: Sequence[Value]) -> Value:
        raise NotImplementedError

    def collect(self, run: Run, adjoints: Sequence[tuple[Folds | None, Value]]) -> bool:
        """Record gradients straight from the adjoints of some folds and return True, if it can."""
        return False

    def backward(
        self, run: Run, values: Sequence[Value], result: Value, adjoint: Value
    ) -> Sequence[Value | None]:
        """Return the adjoint of each source, or None where it has no gradient."""
        raise NotImplementedError
