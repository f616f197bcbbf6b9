"""Facts about floating-point formats, and exact scaling by powers of two."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

LN2 = math.log(2)


class Format(NamedTuple):
    min_exponent: int  # of the smallest normal number
    max_exponent: int  # of the largest power of two
    precision: int  # bits in a mantissa


@functools.cache
def float_format(dtype: torch.dtype) -> Format:
    """Return the limits of `dtype`, or of its real part."""
    info = torch.finfo(dtype)
    lowest = round(math.log2(info.tiny))
    return Format(lowest, 1 - lowest, 1 - round(math.log2(info.eps)))


def double(dtype: torch.dtype) -> torch.dtype:
    """Return the double-precision dtype of the same kind."""
    return torch.complex128 if dtype.is_complex else torch.float64


def sizes_of(tensor: Tensor) -> Tensor:
    """Return |entry|, or for a complex one the larger of its parts, which is much cheaper."""
    if not tensor.is_complex():
        return tensor.abs()
    parts = torch.view_as_real(tensor.conj() if tensor.is_conj() else tensor)
    return parts[..., 0].abs().maximum(parts[..., 1].abs())


def ldexp(mantissa: Tensor, exponent: Tensor) -> Tensor:
    """Return `mantissa * 2**exponent`, also where the power alone is out of range."""
    limit = 2 * float_format(mantissa.dtype).max_exponent
    exponent = exponent.clamp(-limit - 64, limit).to(mantissa.dtype.to_real())
    half = (exponent * 0.5).floor()
    return scale(scale(mantissa, half.exp2()), (exponent - half).exp2())


def scale(tensor: Tensor, factor: Tensor) -> Tensor:
    """Return `tensor * factor` for a real factor."""
    if not tensor.is_complex():
        return tensor * factor
    # Part by part: a complex product is slower, and turns an infinity into NaN.
    parts = torch.view_as_real(tensor.resolve_conj())
    if factor.ndim and tensor.ndim and factor.shape[-1] == 1:
        return torch.view_as_complex((parts.flatten(-2) * factor).unflatten(-1, (-1, 2)))
    return torch.view_as_complex(parts * factor.unsqueeze(-1))


def add_at_(total: Tensor, index: Tensor, terms: Tensor, dim: int = 0) -> Tensor:
    """Do `total.index_add_`, with the same rounding on every call."""
    if total.is_cpu:
        return total.index_add_(dim, index, terms)
    # On CUDA this sorts, where `index_add_` adds in whatever order its threads arrive.
    total.movedim(dim, 0).index_put_((index,), terms.movedim(dim, 0), accumulate=True)
    return total


def safe_dtype(tensors: Sequence[Tensor], log2_factor: float = 0.0) -> torch.dtype | None:
    """Return the tensors' dtype, or its double, if no contraction of them can leave its range."""
    low = high = abs(log2_factor)
    for tensor, (least, top) in zip(tensors, _log2_ranges(tensors), strict=True):
        low, high = low - min(least, 0), high + max(top, 0) + math.log2(tensor.numel())
    dtypes = tensors[0].dtype, double(tensors[0].dtype)
    return next((d for d in dtypes if max(low, high) < -float_format(d).min_exponent), None)


def _log2_ranges(tensors: Sequence[Tensor]) -> list[Sequence[float]]:
    """Return each tensor's `log2_range`, with one wait for an accelerator."""
    if tensors[0].is_cpu:
        return list(map(log2_range, tensors))
    bounds = [
        torch.stack([sizes.masked_fill(sizes == 0, math.inf).amin(), sizes.amax()]).double()
        for sizes in map(sizes_of, tensors)
    ]
    return torch.stack(bounds).log2().nan_to_num(posinf=0, neginf=0).tolist()


def log2_range(tensor: Tensor) -> tuple[float, float]:
    """Return log2 of the smallest and of the largest non-zero size; (0, 0) if there is none."""
    if not tensor.is_cpu and tensor.numel():
        least, top = _log2_ranges([tensor])[0]
        return least, top
    least, top = math.inf, 0.0
    for piece in tensor.reshape(-1).split(2**19):  # pieces in the cache need no fresh memory
        sizes = sizes_of(piece)
        low, high = torch.stack(sizes.aminmax()).tolist() if len(sizes) else (0, 0)
        if high:
            low = low or sizes.masked_fill_(sizes == 0, high).min().item()
            least, top = min(least, low), max(top, high)
    return (math.log2(least), math.log2(top)) if top else (0, 0)
