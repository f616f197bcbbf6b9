"""Batches too large to copy or to move at once, answered in parts."""

import contextlib
import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar

import numpy as np
import torch
from torch import Tensor

from tn2circ.limits import budget, check_size, chunks, computing_on

_BYTES_PER_ENTRY = 16  # of the copies and masks that a query makes of its evidence
_FEW_ROWS = 2**17  # a result takes about 100 bytes on its way, in double precision

# The first row of the part that is being answered, and the shape of the whole batch.
_part: ContextVar[tuple[int, Sequence[int]] | None] = ContextVar("part", default=None)


def in_parts(
    query: Callable[..., tuple[Tensor, ...]],
    device: torch.device,
    arrays: Sequence[tuple[Tensor | None, int]],
    result_size: int = 1,
    work_size: int = 0,
) -> tuple[Tensor, ...]:
    """Return `query(*arrays)`, whose results have the batch axes, and then `result_size` entries.

    Each array comes with the number of its axes after the batch, and a row may need `work_size`
    entries on the way. Only one part is on `device` at a time, even if gradients are recorded.
    """
    given = [(array, axes) for array, axes in arrays if array is not None]
    sizes = [math.prod(t.shape[-axes:]) for t, axes in given]
    row_bytes = _BYTES_PER_ENTRY * (sum(sizes) + 2 * max(result_size, work_size))
    try:
        batch = broadcast("", *[t.shape[:-axes] for t, axes in given])
    except ValueError:  # the query says which
        batch = torch.Size()
    with computing_on(device):
        if batch.numel() * row_bytes <= budget() or batch.numel() < 2:
            return query(*[array for array, _ in arrays])
        check_size("The result", [*batch, result_size], 8, "Pass fewer rows at a time.")
        results, is_moved = [], any([t.device != device for t, _ in given])
        with torch.autograd.graph.save_on_cpu() if is_moved else contextlib.nullcontext():
            for rows in chunks(batch.numel(), row_bytes, batch.numel()):
                token = _part.set((rows.start, batch))
                try:
                    results.append(query(*[_take(*array, batch, rows) for array in arrays]))
                finally:
                    _part.reset(token)
    return tuple([torch.cat(parts).unflatten(0, batch) for parts in zip(*results, strict=True)])


def is_read_in_place(x: Tensor, device: torch.device) -> bool:
    """Return whether complete rows need no copy, and are few enough to need no parts either."""
    is_few = math.prod(x.shape[:-1]) <= _FEW_ROWS
    return is_few and x.device == device and not x.is_floating_point()


def name_row(row: int, batch: Sequence[int]) -> str:
    """Return words for a row of a flattened batch, as the caller would index it."""
    first, batch = _part.get() or (0, batch)
    index = [(first + row) // math.prod(batch[k + 1 :]) % batch[k] for k in range(len(batch))]
    return f"row {tuple(index) if len(batch) > 1 else first + row}"


def broadcast(name: str, shape: Sequence[int] = (), *others: Sequence[int]) -> torch.Size:
    """Return the shape that these broadcast to, where the first is that of `name`."""
    for other in others:
        padded = [(1,) * (len(b) - len(a)) + tuple(a) for a, b in ((shape, other), (other, shape))]
        if any(a != b and 1 not in (a, b) for a, b in zip(*padded, strict=True)):
            raise ValueError(
                f"{name} has shape {tuple(shape)}, which does not broadcast against "
                f"{tuple(other)}. Put any batch axes first, and the variables after them."
            )
        shape = [b if a == 1 else a for a, b in zip(*padded, strict=True)]
    return torch.Size(shape)


def _take(array: Tensor | None, axes: int, batch: torch.Size, rows: slice) -> Tensor | None:
    if array is None or array.ndim <= axes:
        return array
    array = array.expand(*batch, *array.shape[-axes:])
    if len(batch) == 1:
        return array[rows]
    return array[
        tuple(map(torch.from_numpy, np.unravel_index(range(rows.start, rows.stop), batch)))
    ]
