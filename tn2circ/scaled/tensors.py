"""Arithmetic on whole tensors that is safe at any scale, for conversions.

A plain tensor stays plain, bit for bit, as long as its dtype can hold the results.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from tn2circ.limits import check_size
from tn2circ.scaled.floats import float_format, log2_range, safe_dtype
from tn2circ.scaled.pairing import Labels
from tn2circ.scaled.paths import contraction_path
from tn2circ.scaled.per_unit import UnitScaled

Numbers: TypeAlias = Tensor | UnitScaled

_SCALED_BYTES = 128  # for each entry of a scaled product, with its temporaries


def lift(numbers: Numbers) -> UnitScaled:
    return numbers if isinstance(numbers, UnitScaled) else UnitScaled.of(numbers)


def einsum(operands: Sequence[tuple[Numbers, Labels]], output: Labels, sizes: Labels) -> Numbers:
    """Return the contraction of labelled operands, as a flat vector.

    Only the order of an operand's entries counts, not its shape. Each label
    longer than 1 must be in two operands, or in one and the output.
    """
    first, labels = operands[0]
    if len(operands) == 1:
        labels, output = (tuple(k for k in axes if sizes[k] > 1) for axes in (labels, output))
        if labels == output:
            return first.reshape(-1)

        def permute(tensor: Tensor) -> Tensor:
            tensor = tensor.reshape([sizes[k] for k in labels])
            return tensor.permute([labels.index(k) for k in output]).reshape(-1)

        return first.move(permute) if isinstance(first, UnitScaled) else permute(first)
    inputs = tuple(labels for _, labels in operands)
    path = contraction_path(inputs, output, sizes, (False,) * len(inputs))
    plain = [numbers for numbers, _ in operands if isinstance(numbers, Tensor)]
    safe = safe_dtype(plain) if len(plain) == len(operands) else None
    largest = max(pairing.num_units for *_, pairing in path)
    check_size("This contraction", [largest], 3 * safe.itemsize if safe else _SCALED_BYTES)
    values: dict[int, Any] = {
        k: (plain[k].to(safe) if safe else lift(numbers)).reshape(1, 1, -1)
        for k, (numbers, _) in enumerate(operands)
    }
    for number, (left, right, pairing) in enumerate(path, len(operands)):
        a, b = values.pop(left), values.pop(right)
        values[number] = pairing(a, b) if safe else a.contract(b, pairing)
    result = values[number].reshape(-1)
    if safe is None or safe == plain[0].dtype:
        return result
    (low, high), limits = log2_range(result), float_format(plain[0].dtype)
    if limits.min_exponent < low and high < limits.max_exponent:
        return result.to(plain[0].dtype)
    check_size("This contraction", [len(result)], _SCALED_BYTES)
    return lift(result)


def share_scale(factors: Sequence[Numbers], log_scale: float, dtype: torch.dtype) -> list[Tensor]:
    """Return plain tensors whose product is that of `factors` times `exp(log_scale)`.

    The first takes the scale. If `dtype` cannot hold that, they all share it.
    """
    factors = [lift(factors[0]).times_exp(log_scale) if log_scale else factors[0], *factors[1:]]
    if not all(isinstance(factor, Tensor) or factor.fits(dtype) for factor in factors):
        centred, exponents = zip(*map(centre, map(lift, factors)), strict=True)
        share, extra = divmod(sum(exponents), len(factors))
        factors = [
            UnitScaled(factor.mantissa, factor.exponent + float(share + (k < extra)))
            for k, factor in enumerate(centred)
        ]
    return [lower(factor, dtype) for factor in factors]


def centre(numbers: UnitScaled) -> tuple[UnitScaled, int]:
    """Return the numbers divided by 2**k so that their exponents straddle 0, and k."""
    middle = int(sum(numbers.exponent_range()) // 2)
    return UnitScaled(numbers.mantissa, numbers.exponent - float(middle)), middle


def lower(numbers: Numbers, dtype: torch.dtype) -> Tensor:
    """Return a plain tensor, or raise `ValueError` if `dtype` would lose an entry."""
    if isinstance(numbers, Tensor):
        return numbers.to(dtype)
    if not numbers.fits(dtype):
        (lowest, highest), limits = numbers.exponent_range(), float_format(dtype)
        remedy = (
            "Convert the source to double precision first, or keep"
            if (limits.precision < 53)
            else "Keep"
        )
        raise ValueError(
            f"The result has entries from 2^{lowest:.0f} to 2^{highest:.0f}, but {dtype} holds "
            f"only 2^{limits.min_exponent} to 2^{limits.max_exponent}. "
            f"{remedy} it as a circuit, which works at any scale."
        )
    return numbers.to_tensor(dtype)
