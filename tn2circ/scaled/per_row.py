"""Numbers with one exponent per row, and a running bound on what underflow may have cost.

Mantissas keep the model's dtype, so products are plain BLAS calls. They are
rescaled only when bounds known on the host say so, and nothing here waits for
an accelerator. A row is right if no term of it can have underflowed, or if all
its entries stand far above those that may have.
Any other row is reported as doubtful, for the caller to redo.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tn2circ.scaled.floats import LN2, add_at_, float_format, log2_range, scale, sizes_of
from tn2circ.scaled.pairing import Pairing
from tn2circ.scaled.per_unit import UnitScaled, finite

_MARKS = (1, 1, 1)
_MANY_TO_MAP = 2**12  # entries; fewer are not worth searching for zeros
_TAME = 16  # a matrix whose largest entry is more bits from 1 is worth a rescaled copy
_USUAL_SPREAD = 10  # bits between a fresh row's extremes; it only decides when to rescale
# A row of zeros gives way to any other in a sum, and nothing in it can underflow.
_ZERO_EXPONENT, _ZERO_FLOOR = -1e200, 1e250


@dataclass(slots=True)  # not frozen, which would triple the time to make one
class RowScaled:
    """`mantissa * 2**exponent`, of shape (fold, row, unit).

    Attributes:
        marks: (fold, row or 1, 3) in float64, or None for zeros. It holds each
            row's exponent, floor and noise, all of which add up in a product.
        low: with the floor, bounds log2 of every non-zero term since the last rescaling.
        high: bounds log2 of every entry. The error from underflow is at most
            noise * 2**high times the smallest normal number.
    """

    mantissa: Tensor
    marks: Tensor | None
    low: float
    high: float

    @classmethod
    def of_parameters(cls, values: Tensor, dtype: torch.dtype) -> "RowScaled":
        """Return parameters, measured, and rescaled if some fold is far from 1."""
        if not values.is_cpu:  # they are measured where they are, so that the host need not wait
            return cls(values.to(dtype), None, 0, 0)._rescale()
        low, high = log2_range(values)
        plain = cls(values.to(dtype), None, min(low, 0), max(high, 0))
        if high > _TAME or (low < -_TAME and _has_small_fold(values)):
            return plain._rescale()
        return plain

    @classmethod
    def of_bits(cls, values: Tensor) -> "RowScaled":
        """Return zeros and ones."""
        return cls(values, None, 0, 0)

    @classmethod
    def of_log(cls, log_values: Tensor, dtype: torch.dtype) -> "RowScaled":
        """Return `exp(log_values)`."""
        top = log_values.amax(2, keepdim=True)
        log2_top = top.double() / LN2
        exponent = log2_top.ceil()
        # The whole exponent is split off in float64, however far out in a tail the row is.
        fraction = (finite(log2_top) - finite(exponent)).exp2().to(log_values.dtype)
        shifted = log_values - finite(top)
        floor = shifted.amin(2, keepdim=True).double() / LN2 - 1
        return cls._fresh((shifted.exp_() * fraction).to(dtype), exponent, floor)

    @classmethod
    def of_units(cls, values: UnitScaled, dtype: torch.dtype) -> "RowScaled":
        top = values.exponent.amax(2, keepdim=True)
        floor = finite(values.exponent - finite(top)).amin(2, keepdim=True) - 1
        return cls._fresh(values.relative_to(finite(top)).to(dtype), top, floor)

    @classmethod
    def _fresh(
        cls, mantissa: Tensor, exponent: Tensor, floor: Tensor, noise: Tensor | None = None
    ) -> "RowScaled":
        floor = (floor + _USUAL_SPREAD).masked_fill_(exponent == -math.inf, _ZERO_FLOOR)
        noise = torch.zeros_like(floor) if noise is None else noise
        marks = torch.cat([exponent.nan_to_num(neginf=_ZERO_EXPONENT), floor, noise], 2)
        return cls(mantissa, marks, -_USUAL_SPREAD, 0)

    @staticmethod
    def cat(parts: Sequence["RowScaled"]) -> "RowScaled":
        mantissa, marks = torch.cat([part.mantissa for part in parts]), None
        if any(part.marks is not None for part in parts):
            marks = torch.cat([part._all_marks() for part in parts])
        return RowScaled(mantissa, marks, min(p.low for p in parts), max(p.high for p in parts))

    @staticmethod
    def join(parts: Sequence["RowScaled"]) -> "RowScaled":
        """Return the parts side by side on the unit axis, at each row's largest exponent."""
        exponent, floor, noise = torch.stack([part._all_marks() for part in parts]).split(1, 3)
        shift = exponent - (top := exponent.amax(0))
        factors = shift.exp2().to(parts[0].mantissa.dtype.to_real())
        mantissa = torch.cat([*map(scale, [part.mantissa for part in parts], factors)], 2)
        marks = torch.cat([top, (floor + shift).amin(0), noise.amax(0)], 2)
        return RowScaled(mantissa, marks, min(p.low for p in parts), max(p.high for p in parts))

    @property
    def shape(self) -> torch.Size:
        return self.mantissa.shape

    def __getitem__(self, folds: slice | Tensor) -> "RowScaled":
        marks = None if self.marks is None else self.marks[folds]
        if isinstance(folds, slice):
            return RowScaled(self.mantissa[folds], marks, self.low, self.high)
        # This copies whole folds, where indexing goes entry by entry.
        return RowScaled(self.mantissa.index_select(0, folds), marks, self.low, self.high)

    def pick(self, gather: Callable[[Tensor], Tensor], folds: Tensor) -> "RowScaled":
        """Return the entries that `gather` takes from these folds."""
        marks = None if self.marks is None else self.marks[folds]
        return RowScaled(gather(self.mantissa), marks, self.low, self.high)

    def where(self, condition: Tensor, other: "RowScaled") -> "RowScaled":
        """Return these numbers in the rows where `condition`, (fold, row, 1), holds."""
        mantissa, marks = self.mantissa.where(condition, other.mantissa), None
        if self.marks is not None or other.marks is not None:
            marks = self._all_marks().where(condition, other._all_marks())
        return RowScaled(mantissa, marks, min(self.low, other.low), max(self.high, other.high))

    def to(self, dtype: torch.dtype) -> "RowScaled":
        """Return the numbers in a dtype that is no narrower."""
        if self.mantissa.dtype is dtype:
            return self
        return RowScaled(self.mantissa.to(dtype), self.marks, self.low, self.high)

    def conj(self) -> "RowScaled":
        return RowScaled(self.mantissa.conj(), self.marks, self.low, self.high)

    def settle(self, fan_in: int) -> "RowScaled":
        """Rescale, if a product of `fan_in` such values and a weight might use up the range."""
        budget = 0.4 * float_format(self.mantissa.dtype).max_exponent
        return self._rescale() if fan_in * (self.high - self.low) > budget else self

    def contract(self, other: "RowScaled", pairing: Pairing, sum_rows: bool = False) -> "RowScaled":
        """Return the pairwise product that `pairing` describes."""
        a, b = self, other
        growth = math.log2(pairing.num_terms * (a.shape[1] if sum_rows else 1))
        growth += a.mantissa.is_complex()  # each part of a complex product has two terms
        if a.high + b.high + growth > float_format(a.mantissa.dtype).max_exponent - 8:
            a, b = a._rescale(), b._rescale()
        marks = b.marks if a.marks is None else a.marks if b.marks is None else a.marks + b.marks
        left = a.mantissa
        if sum_rows:
            left, marks = _align_rows(left, marks)
        product = pairing(left, b.mantissa, sum_rows)
        return RowScaled(product, marks, a.low + b.low, a.high + b.high + growth)

    def squared(self, sums: Tensor, num_terms: int) -> "RowScaled":
        """Return these `sums` of products of two mantissas of a row, too small to overflow."""
        marks, growth = None if self.marks is None else 2 * self.marks, math.log2(2 * num_terms)
        return RowScaled(sums, marks, 2 * self.low, 2 * self.high + growth)

    def add_at(self, index: Tensor, size: int) -> "RowScaled":
        """Return `size` sums of folds, fold k going to sum `index[k]`."""
        terms, marks = self.mantissa, self.marks
        if marks is not None:
            exponent, floor, noise = marks.split_with_sizes(_MARKS, 2)
            spread, shape = index.view(-1, 1, 1).expand_as(floor), (size, *floor.shape[1:])
            top = floor.new_full(shape, _ZERO_EXPONENT)
            top.scatter_reduce_(0, spread, exponent, "amax", include_self=False)
            shift = exponent - top[index]
            terms = scale(terms, shift.exp2().to(terms.dtype.to_real()))
            lowest = floor.new_full(shape, _ZERO_FLOOR)
            lowest.scatter_reduce_(0, spread, floor + shift, "amin")
            marks = torch.cat([top, lowest, floor.new_zeros(shape).index_add_(0, index, noise)], 2)
        total = add_at_(terms.new_zeros(size, *terms.shape[1:]), index, terms)
        return RowScaled(total, marks, self.low, self.high + math.log2(len(index)))

    def add_rows_at(self, index: Tensor, size: int) -> "RowScaled":
        """Return (fold, size, unit) sums, row r of fold f going to `index[f, r]` of all of them."""
        folds, rows, units = self.shape
        terms, marks = _align_rows(self.mantissa, self.marks)
        total = terms.new_zeros(folds * size, units)
        add_at_(total, index.flatten(), terms.reshape(-1, units))
        return RowScaled(
            total.view(folds, size, units), marks, self.low, self.high + math.log2(rows)
        )

    def move(self, rearrange: Callable[[Tensor], Tensor]) -> "RowScaled":
        """Return the numbers after an operation that only moves entries among those of one mark."""
        return RowScaled(rearrange(self.mantissa), self.marks, self.low, self.high)

    def to_units(self) -> tuple[UnitScaled, Tensor]:
        """Return the numbers, and which rows are doubtful."""
        exponent, floor, noise = self._all_marks().split_with_sizes(_MARKS, 2)
        noise = self._noise(floor, noise, sizes_of(self.mantissa).amin(2, keepdim=True))
        return UnitScaled.of(self.mantissa, exponent), noise.any(0)[:, 0]

    def map_units(self, function: Callable[[UnitScaled], UnitScaled]) -> "RowScaled":
        """Return any function of the numbers. Where they are doubtful, so is all that follows."""
        if self.mantissa.is_cpu and self.shape.numel() >= _MANY_TO_MAP:
            is_used = self.mantissa.flatten(0, 1).any(0)
            if 2 * (len(used := is_used.nonzero()[:, 0]) + 1) < len(is_used):
                # A deterministic circuit's weights are mostly zeros, for which one can stand.
                few = self.move(lambda t: torch.nn.functional.pad(t[..., used], (1, 0)))
                places = is_used.cumsum(0) * is_used
                return few.map_units(function).move(lambda t: t.index_select(2, places))
        units, is_doubtful = self.to_units()
        result = RowScaled.of_units(function(units), self.mantissa.dtype)
        result._all_marks()[..., 2].masked_fill_(is_doubtful, math.inf)
        return result

    def to_weights(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the mantissa, each row's exponent, and whether its largest entry is doubtful."""
        exponent, floor, noise = self._all_marks().split_with_sizes(_MARKS, 2)
        noise = self._noise(floor, noise, sizes_of(self.mantissa).amax(2, keepdim=True))
        return self.mantissa, exponent, noise != 0

    def to_gradient(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return plain numbers as two factors, and whether a gradient could show their error."""
        exponent, floor, noise = self._all_marks().split_with_sizes(_MARKS, 2)
        limits = float_format(self.mantissa.dtype)
        # In units of the smallest normal number, which the factor itself may lose.
        error = (self._noise(floor, noise).log2() + exponent).clamp_(min=0) + self.high
        is_doubtful = (error > -0.6 * limits.min_exponent) | (exponent > limits.max_exponent)
        factor = exponent.exp2().to(self.mantissa.dtype.to_real())
        return self.mantissa, factor, is_doubtful.any()

    def _all_marks(self) -> Tensor:
        shape = (*self.shape[:2], 3)
        if self.marks is None:
            return self.mantissa.new_zeros(shape, dtype=torch.float64)
        return self.marks.expand(shape)

    def _noise(self, floor: Tensor, noise: Tensor, bottom: Tensor | None = None) -> Tensor:
        """Return the noise after any new underflow: none where even `bottom` dwarfs it."""
        limits = float_format(self.mantissa.dtype)
        noise = noise + (floor < limits.min_exponent + self.high - self.low)
        if bottom is None:
            return noise
        headroom = 2.0 ** (-limits.min_exponent - limits.precision - self.high)
        return noise.masked_fill_(bottom.double() * headroom >= noise, 0)

    def _rescale(self) -> "RowScaled":
        exponent, floor, noise = self._all_marks().split_with_sizes(_MARKS, 2)
        sizes = sizes_of(self.mantissa)
        top, least = sizes.amax(2, keepdim=True), sizes.amin(2, keepdim=True)
        noise = self._noise(floor, noise, least)
        if not (sizes.is_cpu and least.all()):
            least = sizes.masked_fill_(sizes == 0, math.inf).amin(2, keepdim=True)
        limit = -float_format(sizes.dtype).min_exponent
        shift = top.log2().ceil_().clamp_(-limit, limit)
        mantissa = scale(self.mantissa, (-shift).exp2_())
        # A row that has underflowed to zeros could be anything.
        is_zero = top == 0
        gain = (self.high - shift.double()).exp2_().masked_fill_(is_zero, math.inf)
        noise = (noise * gain).nan_to_num_(0.0, math.inf)
        exponent = (exponent + shift).masked_fill_(is_zero, -math.inf)
        return self._fresh(mantissa, exponent, (least.log2() - shift).double(), noise)


def _has_small_fold(values: Tensor) -> bool:
    parts = torch.view_as_real(values).flatten(2) if values.is_complex() else values
    return log2_range(parts.amax(2).maximum(-parts.amin(2)))[0] < -_TAME


def _align_rows(mantissa: Tensor, marks: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Bring all rows of a fold to the largest exponent among them, ready to be summed."""
    if marks is None or marks.shape[1] == 1:
        return mantissa, marks
    exponent, floor, noise = marks.split_with_sizes(_MARKS, 2)
    top = exponent.amax(1, keepdim=True)
    shift = exponent - top
    marks = torch.cat([top, (floor + shift).amin(1, keepdim=True), noise.amax(1, keepdim=True)], 2)
    return scale(mantissa, shift.exp2().to(mantissa.dtype.to_real())), marks
