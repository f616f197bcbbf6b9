"""What the discrete networks share: lists of arrays, and the way to a dense tensor."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tn2circ.arrays import ArrayLike
from tn2circ.limits import check_size
from tn2circ.scaled import lift
from tn2circ.scaled.floats import LN2, safe_dtype

_MAX_AXES = 64  # torch's limit for most operations


def as_list(arrays: Any, name: str, allows_empty: bool = False) -> list[ArrayLike]:
    if not isinstance(arrays, Iterable) or isinstance(arrays, Mapping | set):
        raise TypeError(f"{name} must be a list, not a {type(arrays).__name__}.")
    listed = list(arrays)
    if not listed and not allows_empty:
        raise ValueError(f"{name} is empty. Give it at least one entry.")
    return listed


def check_dense(what: str, shape: Sequence[int], dtype: torch.dtype) -> None:
    """Raise unless a tensor of this shape can be made."""
    check_size(what, shape, dtype.itemsize, "Its circuit gives any entry without it.")
    if len(shape) > _MAX_AXES:
        raise ValueError(
            f"{what} would have {len(shape)} axes, but torch allows {_MAX_AXES}. "
            "Its circuit gives any entry without it."
        )


def middle_of(shape: Sequence[int]) -> int:
    """Return the number of axes, at least 1, that splits a tensor's entries most evenly."""
    sizes = [math.prod(shape[:k]) for k in range(len(shape) + 1)]
    return min(range(1, len(shape) + 1), key=lambda k: sizes[k] + sizes[-1] // sizes[k])


def contract(
    formula: Callable[[list[Any]], Any], arrays: Sequence[Tensor], log_scale: float = 0.0
) -> Tensor:
    """Return `formula(arrays) * exp(log_scale)`, for a formula that is linear in each array.

    It gets plain tensors if no product of their entries can leave the float range, and
    otherwise scaled numbers, so it may use only `@`, `*`, indexing and `reshape`.
    """
    dtype = arrays[0].dtype
    if safe := safe_dtype(arrays, log_scale / LN2):
        result = formula([array.to(safe) for array in arrays])
        return (result * math.exp(log_scale) if log_scale else result).to(dtype)
    return formula([lift(array) for array in arrays]).times_exp(log_scale).to_tensor(dtype)
