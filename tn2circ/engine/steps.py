"""The steps that plans are made of. Each computes many nodes at once, and has an adjoint."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tn2circ.engine.store import Snapshot
from tn2circ.graph.nodes import Density, Identity, Ones, Weight
from tn2circ.scaled import Pairing, RowScaled, UnitScaled

Value = Any  # a RowScaled or a UnitScaled, whichever the tier uses; (fold, row, unit)
Folds = slice | Tensor

_SMALL_GRADIENT = 2**15  # entries; below this, copying costs less than calls


class Tier(NamedTuple):
    """An arithmetic and a dtype in which to run a plan."""

    numbers: type[RowScaled] | type[UnitScaled]
    dtype: torch.dtype


@dataclass
class Run:
    """What steps read, and where their adjoints put the gradients that they find."""

    snapshot: Snapshot
    tier: Tier
    x: Tensor
    weight_gradients: list[tuple[Weight, Tensor, Tensor]] = field(default_factory=list)
    x_gradients: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    doubts: list[Tensor] = field(default_factory=list)

    def columns(self, variables: Tensor) -> Tensor:
        return self.x.T[variables]  # (fold, row)

    def plain(self, adjoint: Value) -> Tensor:
        gradient, is_doubtful = adjoint.to_gradient()
        self.doubts.append(is_doubtful)
        return gradient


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

    def read(self, values: Sequence[Value]) -> Value:
        if len(self.pieces) == 1:
            value = take(values[self.pieces[0].step], self.pieces[0].folds)
        else:
            parts = [take(values[piece.step], piece.folds) for piece in self.pieces]
            value = take(parts[0].cat(parts), self.order)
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

    def backward(
        self, run: Run, values: Sequence[Value], result: Value, adjoint: Value
    ) -> Sequence[Value | None]:
        """Return the adjoint of each source, or None where it has no gradient."""
        raise NotImplementedError


@dataclass
class Load(Step):
    op: Weight

    def forward(self, run: Run, values: Sequence[Value]) -> Value:
        def load() -> Value:
            stack = run.snapshot.stack(self.op).reshape(self.num_folds, 1, -1)
            return run.tier.numbers.of(stack.to(run.tier.dtype))

        return run.snapshot.memo((self.op, run.tier), load)

    def collect(self, run: Run, adjoints: Sequence[tuple[Folds | None, Value]]) -> None:
        """Record the gradients that have arrived for some folds. Small ones go together."""
        every = torch.arange(self.num_folds, device=run.snapshot.device)
        is_small = adjoints[0][1].shape.numel() < _SMALL_GRADIENT and len(adjoints) > 1
        for batch in [adjoints] if is_small else [[adjoint] for adjoint in adjoints]:
            folds, parts = zip(*batch, strict=True)
            index = torch.cat([take(every, part) for part in folds])
            gradient = run.plain(parts[0].cat(parts) if is_small else parts[0])
            run.weight_gradients.append((self.op, index, gradient))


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
        states = run.columns(self.variables).long()[..., None]
        bits = states.new_zeros((*states.shape[:2], self.num_units), dtype=run.tier.dtype)
        return run.tier.numbers.of_bits(bits.scatter_(2, states, 1))


@dataclass
class Gather(Step):
    shape: tuple[int, int, int]  # (before, state, after)
    variables: Tensor

    def forward(self, run: Run, values: Sequence[Value]) -> Value:
        (source,), (before, num_states, after) = self.sources, self.shape
        # A table is read in place, because taking its folds first would copy all of it.
        if len(source.pieces) == 1:
            table, folds = values[source.pieces[0].step], source.pieces[0].folds
        else:
            table, folds = source.read(values), None
        folds = take(torch.arange(table.shape[0], device=self.variables.device), folds)
        states = run.columns(self.variables).long()

        def gather(tensor: Tensor) -> Tensor:
            if before > 1:
                picked = tensor.reshape(-1, *self.shape)[folds[:, None], :, states]
            else:
                index = states + num_states * folds[:, None]
                picked = tensor.reshape(-1, after).index_select(0, index.flatten())
            return picked.reshape(*states.shape, self.num_units)

        return table.pick(gather, folds)

    def backward(self, run: Run, values: Sequence[Value], result: Value, adjoint: Value) -> tuple:
        before, num_states, after = self.shape
        states = run.columns(self.variables).long()
        first = torch.arange(self.num_folds, device=states.device)[:, None] * num_states
        sums = adjoint.add_rows_at(states + first, num_states)  # (fold, state, before*after)
        shape = (self.num_folds, 1, -1)
        return (
            sums.move(lambda t: t.unflatten(2, (before, after)).transpose(1, 2).reshape(shape)),
        )


@dataclass
class Evaluate(Step):
    """Continuous leaves, or their integrals."""

    op: Density
    variables: Tensor
    parameters: tuple[tuple[Weight, Tensor], ...]

    def forward(self, run: Run, values: Sequence[Value]) -> Value:
        return run.tier.numbers.of_log(self._log_values(self._inputs(run)), run.tier.dtype)

    def backward(self, run: Run, values: Sequence[Value], result: Value, adjoint: Value) -> tuple:
        elementwise = Pairing((0,), (0,), (0,), (self.num_units,))
        log_adjoint = run.plain(adjoint.contract(result, elementwise)).real
        with torch.enable_grad():
            inputs = [tensor.clone().requires_grad_() for tensor in self._inputs(run)]
            gradients = torch.autograd.grad(
                self._log_values(inputs), inputs, log_adjoint, materialize_grads=True
            )
        for (op, index), gradient in zip(self.parameters, gradients, strict=False):
            run.weight_gradients.append((op, index, gradient))
        if self.has_rows:
            run.x_gradients.append((self.variables, gradients[-1][..., 0].T))
        return ()

    def _inputs(self, run: Run) -> list[Tensor]:
        inputs = [run.snapshot.stack(op)[index] for op, index in self.parameters]
        if self.has_rows:
            inputs.append(run.columns(self.variables)[..., None])
        return [tensor.to(run.tier.dtype.to_real()) for tensor in inputs]

    def _log_values(self, inputs: list[Tensor]) -> Tensor:
        family, widths = self.op.family, self.op.widths
        count = len(self.parameters) // len(widths)
        members = [inputs[k * count : (k + 1) * count] for k in range(len(widths))]

        def on_axis(tensor: Tensor, axis: int) -> Tensor:
            return tensor.unflatten(2, [-1 if k == axis else 1 for k in range(len(widths))])

        if self.op.is_integrated:
            total = family.log_integral([[on_axis(p, k) for p in m] for k, m in enumerate(members)])
        else:
            terms = [on_axis(family.log_values(inputs[-1], m), k) for k, m in enumerate(members)]
            total = sum(terms[1:], terms[0])
        return total.flatten(2)


@dataclass
class Contract(Step):
    pairing: Pairing
    ends_node: bool
    sums_rows: tuple[bool, bool]  # whether each operand's adjoint is a sum over rows
    differentiates: tuple[bool, bool]

    @property
    def num_operations(self) -> int:
        return self.num_folds * self.num_units * self.pairing.num_terms

    def forward(self, run: Run, values: Sequence[Value]) -> Value:
        left, right = self.sources
        product = left.read(values).contract(right.read(values), self.pairing)
        return product.settle(self.fan_in) if self.ends_node else product

    def backward(self, run: Run, values: Sequence[Value], result: Value, adjoint: Value) -> list:
        adjoint = adjoint.settle(2) if self.ends_node else adjoint
        return [
            adjoint.contract(other.read(values).conj(), pairing, sums_rows) if wanted else None
            for other, pairing, sums_rows, wanted in zip(
                self.sources[::-1],
                self.pairing.adjoints,
                self.sums_rows,
                self.differentiates,
                strict=True,
            )
        ]


@dataclass
class Total(Step):
    """The sum of the operands."""

    def forward(self, run: Run, values: Sequence[Value]) -> Value:
        terms = [source.read(values) for source in self.sources]
        index = torch.arange(self.num_folds, device=run.snapshot.device).repeat(len(terms))
        return terms[0].cat(terms).add_at(index, self.num_folds).settle(self.fan_in)

    def backward(self, run: Run, values: Sequence[Value], result: Value, adjoint: Value) -> list:
        return [adjoint] * len(self.sources)
