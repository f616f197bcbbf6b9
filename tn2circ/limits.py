"""The memory limit, the splitting of batches that keeps work inside it, and the device's part."""

import functools
import gc
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar, cast

import torch

from tn2circ.errors import TooLargeError

F = TypeVar("F", bound=Callable[..., Any])

_limit: ContextVar[float] = ContextVar("memory_limit", default=4 * 2**30)
_budget: ContextVar[float] = ContextVar("memory_budget")
_CPU_BUDGET = 128 * 2**20
_GPU_SHARE = 1 / 16  # of all its memory: what is free changes, and results should not follow it


def memory_limit(num_bytes: float) -> AbstractContextManager[None]:
    """Within this block, refuse any result, or work for one row, that needs more than `num_bytes`.

    The default is 4 GiB. The setting belongs to the current thread or task.
    """
    return _setting(_limit, num_bytes)


def memory_budget(num_bytes: float) -> AbstractContextManager[None]:
    """Within this block, split batches so that their working memory stays near `num_bytes`.

    The default is 128 MiB on the CPU, and a sixteenth of a GPU's memory. The setting belongs
    to the current thread or task.
    """
    return _setting(_budget, num_bytes)


def computing_on(device: torch.device) -> AbstractContextManager:
    """Within this block, work has the device's default budget, and autocast is off."""
    stack = ExitStack()
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        stack.enter_context(torch.autocast(device.type, enabled=False))
    if device.type == "cuda":
        stack.enter_context(torch.cuda.device(device))  # kernels start on the current one
        default = _GPU_SHARE * torch.cuda.get_device_properties(device).total_memory
        stack.enter_context(memory_budget(_budget.get(default)))
    return stack


@contextmanager
def _setting(variable: ContextVar[float], num_bytes: float) -> Iterator[None]:
    if not num_bytes > 0:
        raise ValueError(f"{variable.name} must be a positive number of bytes, not {num_bytes}.")
    token = variable.set(min(num_bytes, 2**62))
    try:
        yield
    finally:
        variable.reset(token)


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pause Python's cycle collector, which would scan a long chain's objects again and again."""
    if was_enabled := gc.isenabled():  # or else another thread's pause may end before `disable`
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def uncompiled(function: F) -> F:
    """Hide a function from `torch.compile`, which would trace planning and rewrite numpy calls."""
    hidden: list[Any] = []

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if "torch._dynamo" not in sys.modules:  # nothing compiles, and importing it takes a second
            return function(*args, **kwargs)
        if not hidden:
            hidden.append(torch.compiler.disable(function))
        return hidden[0](*args, **kwargs)

    return cast(F, call)


def check_size(what: str, shape: Iterable[int], itemsize: int, remedy: str = "") -> None:
    """Raise `TooLargeError` unless an array of this shape is within the memory limit."""
    needed, limit = _log2_bytes(shape, itemsize), math.log2(_limit.get())
    if needed > limit:
        raise TooLargeError(
            f"{what} needs {_format_log2(needed)}, but the memory limit is "
            f"{_format_log2(limit)}. {remedy}{' ' if remedy else ''}"
            "To raise the limit, call it inside `with tn2circ.memory_limit(num_bytes):`."
        )


def budget() -> int:
    """Return the bytes of working memory to stay near."""
    return int(min(_limit.get(), _budget.get(_CPU_BUDGET)))


def chunks(num_rows: int, bytes_per_row: int, max_rows: int = 2**16) -> list[slice]:
    """Split rows into nearly equal runs whose working memory is bounded."""
    size = max(1, min(max_rows, budget() // max(1, bytes_per_row)))
    return split_evenly(num_rows, -(-num_rows // size))


def split_evenly(length: int, num_parts: int) -> list[slice]:
    """Return `num_parts` consecutive slices that cover `range(length)`."""
    return [slice(length * k // num_parts, length * (k + 1) // num_parts) for k in range(num_parts)]


def _log2_bytes(shape: Iterable[int], itemsize: int) -> float:
    # Logarithms, because the exact size of a long chain's tensor has thousands of digits.
    return math.fsum(math.log2(size) if size else -math.inf for size in (*shape, itemsize))


def format_size(num_bytes: int) -> str:
    return _format_log2(math.log2(max(1, num_bytes)))


def _format_log2(log2_bytes: float) -> str:
    if log2_bytes >= 60:
        return f"about 10^{log2_bytes * math.log10(2):.0f} bytes"
    power = max(0, int(log2_bytes // 10))
    unit = ("bytes", "KiB", "MiB", "GiB", "TiB", "PiB")[power]
    return f"{2 ** (log2_bytes - 10 * power):.4g} {unit}"
