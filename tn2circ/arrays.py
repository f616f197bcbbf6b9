"""Users' arrays and numbers, turned into tensors and checked."""

import functools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

ArrayLike = Any  # a torch tensor, a numpy array, a number or nested lists

DTYPES = (torch.float32, torch.float64, torch.complex64, torch.complex128)
_WIDENED = {
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.complex32: torch.complex64,
}


def as_tensor(array: ArrayLike, name: str) -> Tensor:
    """Return `array` as a tensor, which may share its memory."""
    if isinstance(array, Tensor):
        if array.layout != torch.strided:
            raise TypeError(f"{name} is a sparse tensor. Pass its `to_dense()`.")
        return array
    if isinstance(array, Mapping):
        raise TypeError(
            f"{name} must be an array, not a mapping. For evidence on some variables, pass a whole "
            "row with NaN for each missing one."
        )
    if isinstance(array, np.ma.MaskedArray) and array.mask.any():  # masked means missing
        array = np.ma.filled(array.astype(np.promote_types(array.dtype, np.float32)), np.nan)
    try:
        values = np.asarray(array)
    except ValueError as error:
        raise ValueError(f"{name} is ragged. Give all its rows the same length.") from error
    except RuntimeError as error:
        raise TypeError(
            f"{name} is a list of tensors that need gradients. Join them with `torch.stack`."
        ) from error
    if values.dtype.kind not in "biufc":
        raise TypeError(
            f"{name} must hold numbers, but it is a {type(array).__name__} of {values.dtype}. "
            "Pass a torch tensor, a numpy array or nested lists of numbers."
        )
    # torch takes neither read-only, byte-swapped nor negatively strided arrays.
    is_forward = all(stride >= 0 and stride % values.itemsize == 0 for stride in values.strides)
    if not (values.flags.writeable and values.dtype.isnative and is_forward):
        values = values.astype(values.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(values)


def as_parameter(array: ArrayLike, name: str) -> Tensor:
    """Return `array` as a detached tensor of one of `DTYPES`, which may share its memory."""
    tensor = as_tensor(array, name).detach()
    if tensor.dtype in DTYPES:
        return tensor
    return tensor.to(_WIDENED.get(tensor.dtype, torch.float64))


def own_parameters(arrays: Sequence[ArrayLike], names: Sequence[str]) -> list[Tensor]:
    """Return finite, contiguous copies of `arrays` in their common dtype."""
    tensors = [as_parameter(array, name) for array, name in zip(arrays, names, strict=True)]
    dtype = common_dtype(tensor.dtype for tensor in tensors)
    device = common_device(tensors)
    layout = torch.contiguous_format
    copies = [tensor.to(device, dtype, copy=True, memory_format=layout) for tensor in tensors]
    if copies and not torch.stack([copy.sum() for copy in copies]).sum().isfinite():
        for copy, name in zip(copies, names, strict=True):
            check_finite(copy, name)
    return copies


def common_dtype(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    """Return the dtype that all of `dtypes` promote to; float64 if there is none."""
    return functools.reduce(torch.promote_types, set(dtypes) or {torch.float64})


def common_device(tensors: Iterable[Tensor]) -> torch.device:
    """Return the accelerator that some of `tensors` are on, or else the CPU."""
    devices = {tensor.device for tensor in tensors} - {torch.device("cpu")}
    check_one_device("arrays", devices)
    return devices.pop() if devices else torch.device("cpu")


def check_one_device(what: str, devices: Iterable[torch.device]) -> None:
    """Raise `ValueError` unless these devices are all the same."""
    if len(names := sorted(set(map(str, devices)))) > 1:
        raise ValueError(f"The {what} are on {' and '.join(names)}. Move them to one device.")


def resolve_dtype(dtype: torch.dtype | None) -> torch.dtype:
    """Return the dtype that a `dtype=` argument stands for."""
    dtype = torch.get_default_dtype() if dtype is None else dtype
    if dtype not in DTYPES:
        raise TypeError(f"dtype must be one of {', '.join(map(str, DTYPES))}, not {dtype!r}.")
    return dtype


def upload(values: ArrayLike, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Return a few of the host's numbers on a device, without waiting for its queue to empty."""
    return torch.tensor(values, dtype=dtype, device="cpu").to(device, non_blocking=True)


def check_finite(tensor: Tensor, name: str) -> None:
    """Raise `ValueError`, naming the entry, if `tensor` holds a NaN or an infinity."""
    # A finite sum settles it in one pass; an infinite one may only have overflowed.
    if abs(tensor.sum().item() * 0) == 0:
        return
    for index in (~tensor.isfinite()).nonzero()[:1].tolist():
        where = f" at index {tuple(index)}" if index else ""
        raise ValueError(
            f"{name} holds {tensor[tuple(index)].item()}{where}. "
            "Parameters must be finite: replace that entry."
        )


def check_axes(tensor: Tensor, name: str, *axes: str) -> None:
    """Raise `ValueError` unless `tensor` has exactly these axes, none of them empty."""
    if tensor.ndim != len(axes) or 0 in tensor.shape:
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}. "
            f"Give it the axes ({', '.join(axes)}), each of size 1 or more."
        )


def as_real_rows(rows: ArrayLike, name: str) -> Tensor:
    """Return data as (row, variable), without a gradient."""
    x = as_tensor(rows, name).detach()
    check_axes(x, name, "row", "variable")
    if x.is_complex():
        raise TypeError(f"{name} is {x.dtype}, but variables are real. Pass integers or floats.")
    return x


def as_count(value: Any, name: str, minimum: int = 1) -> int:
    """Return `value` as an int of at least `minimum`."""
    try:
        if isinstance(value, bool | np.bool_) or getattr(value, "dtype", None) is torch.bool:
            raise TypeError
        count = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}.") from None
    if count < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {count}.")
    return count


def is_sequence(value: Any) -> bool:
    """Return whether a value holds several numbers, which an array without axes does not."""
    return isinstance(value, Iterable) and getattr(value, "ndim", 1) > 0


def device_of(generator: torch.Generator | None) -> torch.device | None:
    """Return the device that a `generator=` argument draws on, if there is one."""
    if generator is not None and not isinstance(generator, torch.Generator):
        raise TypeError(
            f"generator must be a torch.Generator, not {generator!r}. "
            "Use torch.Generator().manual_seed(seed)."
        )
    return generator.device if generator else None


def as_finite(value: Any, name: str) -> float:
    """Return `value` as a finite float."""
    if value is None or isinstance(value, str):
        raise TypeError(f"{name} must be one finite real number, not {value!r}.")
    number = as_parameter(value, name)
    if number.numel() != 1 or number.is_complex() or not number.isfinite().all():
        raise ValueError(f"{name} must be one finite real number, not {value!r}.")
    return number.item()


def random_normal(
    shape: Sequence[int], dtype: torch.dtype, generator: torch.Generator | None
) -> Tensor:
    """Return standard normal draws, on the generator's device if there is one."""
    return torch.randn(tuple(shape), dtype=dtype, device=device_of(generator), generator=generator)
