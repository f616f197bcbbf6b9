"""The steps that plans are made of. Each computes many nodes at once, and has an adjoint."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tn2circ.engine.simplify import Subcircuit
from tn2circ.engine.store import Snapshot
from tn2circ.graph.nodes import Density, Identity, Ones, Partial, Weight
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
    subcircuit_adjoints: list[tuple[Any, UnitScaled]] = field(default_factory=list)
    shares: list[tuple[Tensor, Tensor, Sequence[Tensor] | None]] = field(default_factory=list)
    doubts: list[Tensor] = field(default_factory=list)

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


def _extra(variables: Tensor, evidence: Partial, count: int) -> Tensor:
    """Return the first `count` of each variable's further columns, as (fold, count)."""
    offsets = torch.arange(count, device=variables.device)
    return evidence.first + evidence.width * variables[:, None] + offsets


@dataclass
class Select(Step):
    """The first operand where a row observes the variable, and else the shared second."""

    variables: Tensor

    def forward(self, run: Run, values: Sequence[Value]) -> Value:
        observed, summed = (source.read(values) for source in self.sources)
        return observed.where(~run.columns(self.variables).isnan()[..., None], summed)

    def backward(self, run: Run, values: Sequence[Value], result: Value, adjoint: Value) -> list:
        is_missing = run.columns(self.variables).isnan()[..., None]
        pairing = Pairing((0,), (), (0,), (self.num_units,))
        return [
            adjoint.contract(run.tier.numbers.of_bits(bits.to(run.tier.dtype)), pairing, sums_rows)
            for bits, sums_rows in ((~is_missing, False), (is_missing, True))
        ]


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
        run.subcircuit_adjoints.append((self.op.start(run.snapshot, run.x), exact[0]))
        return ()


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
        states = run.states(self.variables)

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
        states = run.states(self.variables)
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
    finds_shares: bool

    def forward(self, run: Run, values: Sequence[Value]) -> Value:
        return run.tier.numbers.of_log(self._log_values(self._inputs(run)), run.tier.dtype)

    def backward(self, run: Run, values: Sequence[Value], result: Value, adjoint: Value) -> tuple:
        shares, inputs = run.share(adjoint, result), self._inputs(run)
        if self.finds_shares:
            product = self.op.family.product(self._members(inputs))[1]
            moments = torch.broadcast_tensors(product.mean, product.variance)
            run.shares.append((self.variables, shares, [part.flatten(2) for part in moments]))
            return ()
        with torch.enable_grad():
            inputs = [tensor.clone().requires_grad_() for tensor in inputs]
            log_values = self._log_values(inputs)
        if not log_values.requires_grad:  # the integral of one density is a constant
            return ()
        seed = shares.to(log_values.dtype)
        gradients = torch.autograd.grad(log_values, inputs, seed, materialize_grads=True)
        for (op, index), gradient in zip(self.parameters, gradients, strict=False):
            run.weight_gradients.append((op, index, gradient))
        for columns, gradient in zip(
            self._columns(), gradients[len(self.parameters) :], strict=True
        ):
            run.x_gradients.append((columns, gradient[..., 0].T))
        return ()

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
