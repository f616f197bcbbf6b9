"""Steps that combine the results of others."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tn2circ.engine.chain import kernels
from tn2circ.engine.simplify import Effect
from tn2circ.engine.steps.base import Folds, Run, Step, Value, take
from tn2circ.engine.steps.leaves import load
from tn2circ.engine.switches import may_compile
from tn2circ.graph.nodes import Elementwise, Weight
from tn2circ.scaled import Pairing, RowScaled, UnitScaled
from tn2circ.scaled.floats import add_at_, double

_MIN_FOR_KERNEL = 2**20  # entries of all like tables; fewer would not repay compiling


@dataclass
class Gather(Step):
    shape: tuple[int, int, int]  # (before, state, after)
    variables: Tensor
    table: tuple[Weight, Tensor] | None  # the stored matrices whose rows it takes, if that is all

    def forward(self, run: Run, values: Sequence[Value]) -> Value:
        (source,), (before, num_states, after) = self.sources, self.shape
        # A table is read in place, because taking its folds first would copy all of it.
        if len(source.pieces) == 1:
            table, folds = values[source.pieces[0].step], source.pieces[0].folds
        else:
            table, folds = source.read(run, values), None
        folds = take(torch.arange(table.shape[0], device=self.variables.device), folds)
        states = run.states(self.variables)

        def gather(tensor: Tensor) -> Tensor:
            if before > 1:
                picked = tensor.reshape(-1, *self.shape)[folds[:, None], :, states]
            else:
                index = states + num_states * folds[:, None]
                picked = tensor.reshape(-1, after).index_select(0, index.flatten())
            return picked.reshape(*states.shape, self.num_units)

        return table.pick(gather, folds).to(run.tier.dtype)

    def collect(self, run: Run, adjoints: Sequence[tuple[Folds | None, Value]]) -> bool:
        if not self.table:
            return False
        (op, index), (_, num_states, after) = self.table, self.shape
        # Straight into the table's gradient, which has far more rows.
        for folds, adjoint in adjoints:
            rows = (
                run.states(take(self.variables, folds)) + num_states * take(index, folds)[:, None]
            )
            run.update(op, run.plain(adjoint), functools.partial(_add_rows, rows.flatten(), after))
        return True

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
class Select(Step):
    """The first operand where a row observes the variable, and else the shared second."""

    variables: Tensor

    def forward(self, run: Run, values: Sequence[Value]) -> Value:
        observed, summed = (source.read(run, values) for source in self.sources)
        return observed.where(~run.columns(self.variables).isnan()[..., None], summed)

    def backward(self, run: Run, values: Sequence[Value], result: Value, adjoint: Value) -> list:
        is_missing = run.columns(self.variables).isnan()[..., None]
        pairing = Pairing((0,), (), (0,), (self.num_units,))
        return [
            adjoint.contract(run.tier.numbers.of_bits(bits.to(run.tier.dtype)), pairing, sums_rows)
            for bits, sums_rows in ((~is_missing, False), (is_missing, True))
        ]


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
        product = left.read(run, values).contract(right.read(run, values), self.pairing)
        return product.settle(self.fan_in) if self.ends_node else product

    def backward(self, run: Run, values: Sequence[Value], result: Value, adjoint: Value) -> list:
        adjoint = adjoint.settle(2) if self.ends_node else adjoint
        return [
            adjoint.contract(other.read(run, values).conj(), pairing, sums_rows) if wanted else None
            for other, pairing, sums_rows, wanted in zip(
                self.sources[::-1],
                self.pairing.adjoints,
                self.sums_rows,
                self.differentiates,
                strict=True,
            )
        ]


@dataclass
class Gram(Contract):
    """The product of a matrix (state, unit) with its own conjugate.

    Both adjoints go to that one matrix, so one product gives their sum.
    """

    # The stored matrices that it reads, if they are consecutive.
    table: tuple[Weight, slice | None] | None = None

    def forward(self, run: Run, values: Sequence[Value]) -> Value:
        piece, dtype = self.sources[0].pieces[0], run.tier.dtype
        stored = values[piece.step]
        is_large = self.table and stored.shape.numel() > _MIN_FOR_KERNEL and stored.mantissa.is_cpu
        if not (is_large and isinstance(stored, RowScaled) and may_compile.get()):
            return super().forward(run, values)
        tables, count = take(stored, piece.folds), self.pairing.num_terms
        handed, key = run.snapshot.memo(Gram, dict[str, Tensor]), repr(self.table)
        if dtype == double(narrow := tables.mantissa.dtype):
            matrices = tables.mantissa.view(self.num_folds, count, -1)
            grams = kernels().table_grams(matrices).view(self.num_folds, 1, -1)
            if run.hands_over and self.is_costly and dtype != narrow:
                handed[key] = grams.to(narrow)
        elif (grams := handed.pop(key, None)) is None:
            return super().forward(run, values)
        return tables.squared(grams, count).settle(self.fan_in)

    @property
    def is_costly(self) -> bool:
        """Whether the results are smaller than their stored tables, and so worth keeping."""
        return bool(self.table) and self.pairing.num_terms**2 > self.num_units

    def collect(self, run: Run, adjoints: Sequence[tuple[Folds | None, Value]]) -> bool:
        if not self.table or run.tier.numbers is UnitScaled:
            return False
        (op, matrices), width = self.table, math.isqrt(self.num_units)
        # A table that needs rescaling may be so large that its Gram matrix's adjoint underflows.
        tables, is_tame = run.snapshot.stack(op), load(run, op).marks is None
        if not is_tame or tables.dtype != run.snapshot.dtype:
            return False
        parts = [run.plain(part).to(tables.dtype).reshape(-1, width, width) for _, part in adjoints]
        total = parts[0]
        if len(parts) > 1 or adjoints[0][0] is not None:
            total = tables.new_zeros(self.num_folds, width, width)
            for (folds, _), part in zip(adjoints, parts, strict=True):
                if isinstance(folds, Tensor):
                    add_at_(total, folds, part)
                else:
                    take(total, folds).add_(part)
        run.doubts.append(~total.sum().isfinite())
        add = functools.partial(_add_products, matrices or slice(None), tables)
        run.update(op, total.mT + total.conj(), add)
        return True

    def backward(self, run: Run, values: Sequence[Value], result: Value, adjoint: Value) -> list:
        adjoint, shape = adjoint.settle(2), (*adjoint.shape[:2], math.isqrt(self.num_units), -1)
        mirrored = adjoint.move(lambda t: t.reshape(shape).mT.flatten(2)).conj()
        matrices = self.sources[1].read(run, values).conj()
        return [_add([adjoint, mirrored]).contract(matrices, self.pairing.adjoints[0]), None]


@dataclass
class Total(Step):
    """The sum of the operands."""

    def forward(self, run: Run, values: Sequence[Value]) -> Value:
        return _add([source.read(run, values) for source in self.sources]).settle(self.fan_in)

    def backward(self, run: Run, values: Sequence[Value], result: Value, adjoint: Value) -> list:
        return [adjoint] * len(self.sources)


@dataclass
class Apply(Step):
    op: Elementwise

    def forward(self, run: Run, values: Sequence[Value]) -> Value:
        return self.sources[0].read(run, values).map_units(self.op.at)

    def backward(self, run: Run, values: Sequence[Value], result: Value, adjoint: Value) -> list:
        if adjoint.mantissa.is_complex() and not self.op.is_holomorphic:
            adjoint = adjoint.map_units(
                lambda z: UnitScaled.of(z.mantissa.real.to(z.mantissa.dtype), z.exponent)
            )
        factors = self.sources[0].read(run, values).map_units(self.op.gradient)
        return [adjoint.contract(factors, Pairing((0,), (0,), (0,), (self.num_units,)))]


@dataclass
class Call(Step):
    op: Effect

    def forward(self, run: Run, values: Sequence[Value]) -> Value:
        return self.op.compute(run, [source.read(run, values) for source in self.sources])


@dataclass
class Join(Step):
    """The operands' units, one after another."""

    def forward(self, run: Run, values: Sequence[Value]) -> Value:
        return run.tier.numbers.join([source.read(run, values) for source in self.sources])

    def backward(self, run: Run, values: Sequence[Value], result: Value, adjoint: Value) -> list:
        widths = [values[source.pieces[0].step].shape[2] for source in self.sources]
        parts = map(slice, itertools.accumulate([0, *widths]), itertools.accumulate(widths))
        return [adjoint.move(operator.itemgetter((..., part))) for part in parts]


def _add_rows(rows: Tensor, width: int, stack: Tensor, gradient: Tensor) -> None:
    target, terms = stack.view(-1, width), gradient.flatten(0, 1)
    if target.is_complex():  # torch adds rows of reals faster
        target, terms = (torch.view_as_real(t.resolve_conj()).flatten(1) for t in (target, terms))
    add_at_(target, rows, terms)


def _add_products(part: slice, tables: Tensor, stack: Tensor, adjoints: Tensor) -> None:
    stack[part].baddbmm_(tables[part], adjoints)


def _add(terms: list[Value]) -> Value:
    num_folds = terms[0].shape[0]
    index = torch.arange(num_folds, device=terms[0].mantissa.device).repeat(len(terms))
    return terms[0].cat(terms).add_at(index, num_folds)
