"""Numbers with an exponent of their own, which never overflow or underflow."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tn2circ.limits import chunks
from tn2circ.scaled.floats import LN2, add_at_, double, float_format, ldexp, scale, sizes_of
from tn2circ.scaled.pairing import Pairing

_SAFE = -900  # a double above 2**_SAFE has lost nothing that counts to underflow
_LARGE = 2**14  # entries; a smaller matrix is not worth searching for zeros
FEW_TERMS = 2**24  # which a GPU sums one by one in less time than it takes to ask it anything


@dataclass(frozen=True, slots=True)
class UnitScaled:
    """`mantissa * 2**exponent`, in double precision; a zero has the exponent -inf.

    The methods that `RowScaled` also has take (fold, row, unit).
    """

    mantissa: Tensor
    exponent: Tensor

    @classmethod
    def of(cls, values: Tensor, exponent: Tensor | float = 0.0) -> "UnitScaled":
        """Return `values * 2**exponent`, for whole exponents."""
        values = values.to(double(values.dtype))
        shift = sizes_of(values.detach()).log2().ceil()
        return cls(ldexp(values, -finite(shift)), shift + exponent)

    @classmethod
    def of_parameters(cls, values: Tensor, dtype: torch.dtype) -> "UnitScaled":
        return cls.of(values.to(dtype))

    @classmethod
    def of_log(cls, log_values: Tensor, dtype: torch.dtype) -> "UnitScaled":
        """Return `exp(log_values)`, complex if `dtype` is."""
        log2_values = log_values.double() / LN2
        exponent = log2_values.ceil()
        return cls((log2_values - finite(exponent)).exp2().to(double(dtype)), exponent)

    @classmethod
    def of_units(cls, values: "UnitScaled", dtype: torch.dtype) -> "UnitScaled":
        return cls(values.mantissa.to(double(dtype)), values.exponent)

    @classmethod
    def of_bits(cls, values: Tensor) -> "UnitScaled":
        return cls.of(values)

    @staticmethod
    def cat(parts: Sequence["UnitScaled"], dim: int = 0) -> "UnitScaled":
        mantissas, exponents = [p.mantissa for p in parts], [p.exponent for p in parts]
        return UnitScaled(torch.cat(mantissas, dim), torch.cat(exponents, dim))

    @staticmethod
    def join(parts: Sequence["UnitScaled"]) -> "UnitScaled":
        return UnitScaled.cat(parts, 2)

    @property
    def shape(self) -> torch.Size:
        return self.mantissa.shape

    @property
    def mT(self) -> "UnitScaled":
        return UnitScaled(self.mantissa.mT, self.exponent.mT)

    def move(self, rearrange: Callable[[Tensor], Tensor]) -> "UnitScaled":
        """Return the numbers after an operation that only moves or repeats entries."""
        return UnitScaled(rearrange(self.mantissa), rearrange(self.exponent))

    def reshape(self, *shape: int) -> "UnitScaled":
        return self.move(lambda tensor: tensor.reshape(shape))

    def __getitem__(self, index: object) -> "UnitScaled":
        return self.move(lambda tensor: tensor[index])  # type: ignore[index]

    def pick(self, gather: Callable[[Tensor], Tensor], folds: Tensor) -> "UnitScaled":
        return self.move(gather)

    def where(self, condition: Tensor, other: "UnitScaled") -> "UnitScaled":
        """Return these numbers in the rows where `condition`, (fold, row, 1), holds."""
        mantissa = self.mantissa.where(condition, other.mantissa)
        return UnitScaled(mantissa, self.exponent.where(condition, other.exponent))

    def to(self, dtype: torch.dtype) -> "UnitScaled":
        return self

    def conj(self) -> "UnitScaled":
        return UnitScaled(self.mantissa.conj(), self.exponent)

    def settle(self, fan_in: int) -> "UnitScaled":
        return self

    def __mul__(self, other: "UnitScaled") -> "UnitScaled":
        return UnitScaled.of(self.mantissa * other.mantissa, self.exponent + other.exponent)

    def times_exp(self, log_factor: float) -> "UnitScaled":
        """Return these numbers times `exp(log_factor)`."""
        if log_factor == 0:
            return self
        whole = round(log_factor / LN2)
        rest = math.exp(math.remainder(log_factor, LN2))
        return UnitScaled.of(self.mantissa * rest, self.exponent + float(whole))

    def abs_power(self, power: float) -> "UnitScaled":
        """Return the absolute values to a real power. A zero stays zero."""
        is_zero = self.mantissa == 0
        exponent = finite(self.exponent) * power
        whole = exponent.floor()
        logs = self.mantissa.abs().masked_fill(is_zero, 1).log2() * power + (exponent - whole)
        sizes = (logs - logs.ceil()).exp2().masked_fill(is_zero, 0).to(self.mantissa.dtype)
        return UnitScaled(sizes, (whole + logs.ceil()).masked_fill(is_zero, -math.inf))

    def map_units(self, function: Callable[["UnitScaled"], "UnitScaled"]) -> "UnitScaled":
        return function(self)

    def sum(self, dim: int) -> "UnitScaled":
        top = finite(self.exponent.amax(dim, keepdim=True))
        return UnitScaled.of(self.relative_to(top).sum(dim), top.squeeze(dim))

    def add_at(self, index: Tensor, size: int) -> "UnitScaled":
        """Return `size` sums along the first axis, entry k going to sum `index[k]`."""
        shape = (size, *self.shape[1:])
        spread = index.view(-1, *[1] * (len(shape) - 1)).expand(self.shape)
        top = self.exponent.new_full(shape, -math.inf)
        top = finite(top.scatter_reduce_(0, spread, self.exponent, "amax"))
        terms = self.relative_to(top[index])
        return UnitScaled.of(add_at_(terms.new_zeros(shape), index, terms), top)

    def add_rows_at(self, index: Tensor, size: int) -> "UnitScaled":
        """Return (fold, size, unit) sums, row r of fold f going to `index[f, r]` of all of them."""
        folds, _, units = self.shape
        sums = self.reshape(-1, units).add_at(index.flatten(), folds * size)
        return sums.reshape(folds, size, units)

    def contract(
        self, other: "UnitScaled", pairing: Pairing, sum_rows: bool = False
    ) -> "UnitScaled":
        """Return the pairwise product that `pairing` describes."""
        folds = self.shape[0]
        mantissas, exponents = (self.mantissa, other.mantissa), (self.exponent, other.exponent)
        if pairing.num_terms == 1 and not sum_rows:
            a, b = map(UnitScaled, pairing.broadcast(*mantissas), pairing.broadcast(*exponents))
            return (a * b).reshape(folds, -1, pairing.num_units)
        a, b = map(
            UnitScaled,
            pairing.matrices(*mantissas, sum_rows),
            pairing.matrices(*exponents, sum_rows),
        )
        return (a @ b).move(lambda tensor: pairing.restore(tensor, folds, other.shape[1] == 1))

    def __matmul__(self, other: "UnitScaled") -> "UnitScaled":
        """Return the product of two batches of matrices."""
        if not self.mantissa.is_cpu and self.shape.numel() * other.shape[2] <= FEW_TERMS:
            return (self[..., None] * other[:, None]).sum(2)
        if other._is_sparse(self.shape[0], self.shape[1]):
            return self._times_sparse(other)
        if self._is_sparse(other.shape[0], other.shape[2]):
            return other.mT._times_sparse(self.mT).mT
        # Scaling rows, inner index and columns lets BLAS do the work, exactly if they all fit.
        row = finite(self.exponent.amax(2, keepdim=True))
        inner = (self.exponent - row).amax(1, keepdim=True)
        shifted = other.exponent + inner.mT
        column = finite(shifted.amax(1, keepdim=True))
        left, right = self.exponent - row - finite(inner), shifted - column
        product = scale(self.mantissa, left.exp2()) @ scale(other.mantissa, right.exp2())
        result = UnitScaled.of(product, row + column)
        if finite(left).min() + finite(right).min() > _SAFE:
            return result
        # Entries that came out tiny but have a non-zero term are summed one by one.
        has_term = left.isfinite().float() @ right.isfinite().float() > 0
        doubtful = (has_term & (product.abs() < 2.0**_SAFE)).nonzero()
        for part in chunks(len(doubtful), 128 * self.shape[2]):
            batch, i, j = doubtful[part].unbind(1)
            exact = (self[batch, i] * other[batch, :, j]).sum(1)
            result.mantissa[batch, i, j] = exact.mantissa
            result.exponent[batch, i, j] = exact.exponent
        return result

    def _is_sparse(self, count: int, num_vectors: int) -> bool:
        """Return whether these matrices have more entries than their product has terms."""
        size = self.mantissa.numel()
        is_large = size >= _LARGE and self.shape[0] == count
        return is_large and int(self.mantissa.count_nonzero()) * num_vectors < size

    def _times_sparse(self, other: "UnitScaled") -> "UnitScaled":
        (batch, inner, column), (count, _, width) = other.mantissa.nonzero().T, other.shape
        terms = self[batch, :, inner] * other[batch, inner, column][:, None]
        return terms.add_at(batch * width + column, count * width).reshape(count, width, -1).mT

    def relative_to(self, exponent: Tensor) -> Tensor:
        """Return the numbers divided by `2**exponent`, which must be finite and no smaller."""
        return scale(self.mantissa, (self.exponent - exponent).exp2())

    def to_units(self) -> tuple["UnitScaled", Tensor]:
        return self, self.exponent.new_zeros(self.shape[1], dtype=torch.bool)

    def to_weights(self) -> tuple[Tensor, Tensor, Tensor]:
        top = self.exponent.amax(2, keepdim=True)
        return self.relative_to(finite(top)), top, torch.zeros_like(top, dtype=torch.bool)

    def to_gradient(self) -> tuple[Tensor, Tensor, Tensor]:
        one = self.exponent.new_ones(1, 1, 1)
        return self.to_tensor(self.mantissa.dtype), one, one.new_zeros((), dtype=torch.bool)

    def to_tensor(self, dtype: torch.dtype) -> Tensor:
        """Return plain numbers, which are 0 or infinite where `dtype` cannot hold them."""
        return ldexp(self.mantissa, self.exponent).to(dtype)

    def exponent_range(self) -> tuple[float, float]:
        """Return the lowest and highest exponents of the non-zero entries; (0, 0) if none."""
        exponents = self.exponent[self.exponent.isfinite()]
        return (exponents.min().item(), exponents.max().item()) if len(exponents) else (0, 0)

    def fits(self, dtype: torch.dtype) -> bool:
        """Return whether every entry is a normal number of `dtype`, or zero."""
        (lowest, highest), limits = self.exponent_range(), float_format(dtype)
        return lowest > limits.min_exponent and highest <= limits.max_exponent

    def log_abs(self) -> Tensor:
        """Return log |value|. A zero gives -inf, with a gradient of 0."""
        is_zero = self.mantissa == 0
        log_mantissa = self.mantissa.masked_fill(is_zero, 1).abs().log()
        return log_mantissa.add(self.exponent, alpha=LN2).masked_fill(is_zero, -math.inf)


def finite(exponent: Tensor) -> Tensor:
    """Return `exponent` with 0 in place of the -inf that marks a zero."""
    return exponent.nan_to_num(neginf=0.0)
