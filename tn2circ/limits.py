"""The memory limit, and the splitting of batches that keeps work inside it."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tn2circ.errors import TooLargeError

_limit: ContextVar[float] = ContextVar("memory_limit", default=4 * 2**30)
_CHUNK_BYTES = 128 * 2**20


@contextmanager
def memory_limit(num_bytes: float) -> Iterator[None]:
    """Within this block, refuse any result that needs more than `num_bytes`.

    The default is 4 GiB. The setting belongs to the current thread or task.
    """
    if not num_bytes > 0:
        raise ValueError(f"The memory limit must be a positive number of bytes, not {num_bytes}.")
    token = _limit.set(num_bytes)
    try:
        yield
    finally:
        _limit.reset(token)


def check_size(what: str, shape: Iterable[int], itemsize: int, remedy: str = "") -> None:
    """Raise `TooLargeError` unless an array of this shape is within the memory limit."""
    needed, limit = _log2_bytes(shape, itemsize), math.log2(_limit.get())
    if needed > limit:
        raise TooLargeError(
            f"{what} needs {_format_bytes(needed)}, but the memory limit is "
            f"{_format_bytes(limit)}. {remedy}{' ' if remedy else ''}"
            "To raise the limit, call it inside `with tn2circ.memory_limit(num_bytes):`."
        )


def chunks(num_rows: int, bytes_per_row: int, max_rows: int = 2**16) -> list[slice]:
    """Split rows into nearly equal runs whose working memory is bounded."""
    budget = int(min(_limit.get(), _CHUNK_BYTES))
    size = max(1, min(max_rows, budget // max(1, bytes_per_row)))
    return split_evenly(num_rows, -(-num_rows // size))


def split_evenly(length: int, num_parts: int) -> list[slice]:
    """Return `num_parts` consecutive slices that cover `range(length)`."""
    return [slice(length * k // num_parts, length * (k + 1) // num_parts) for k in range(num_parts)]


def _log2_bytes(shape: Iterable[int], itemsize: int) -> float:
    # Logarithms, because the exact size of a long chain's tensor has thousands of digits.
    return math.fsum(math.log2(size) if size else -math.inf for size in (*shape, itemsize))


def _format_bytes(log2_bytes: float) -> str:
    if log2_bytes >= 60:
        return f"about 10^{log2_bytes * math.log10(2):.0f} bytes"
    power = max(0, int(log2_bytes // 10))
    unit = ("bytes", "KiB", "MiB", "GiB", "TiB", "PiB")[power]
    return f"{2 ** (log2_bytes - 10 * power):.4g} {unit}"
