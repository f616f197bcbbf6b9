"""Kernels run on torch's own threads, through `torch_parallel_for` of its stable C interface.

After each operation those threads spin for milliseconds, so a separate pool
would have to fight them for the cores.
"""

import ctypes
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch

from tn2circ.engine.processes import is_forked

T = TypeVar("T")
R = TypeVar("R")

_MIN_WORK = 2**23  # multiply-adds that repay waking a thread
_Callback = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)


def num_workers(work: float) -> int:
    """Return how many threads a job of this many multiply-adds should use."""
    return max(1, min(torch.get_num_threads(), int(work // _MIN_WORK)))


def run(task: Callable[[T], R], items: Sequence[T], workers: int) -> list[R]:
    """Return `task` of each item, on up to `workers` threads."""
    workers = min(workers, len(items))
    if workers < 2 or is_forked():
        return list(map(task, items))
    results: dict[int, R] = {}
    errors: list[BaseException] = []
    queue = enumerate(items)

    def work(*_: object) -> None:
        try:
            for number, item in queue:
                if not errors:
                    results[number] = task(item)
        except BaseException as error:  # C would swallow it, Ctrl-C included
            errors.append(error)

    _parallel_for()(0, workers, 1, _Callback(work), None)
    if errors:
        raise errors[0]
    return [results[number] for number in range(len(items))]


@functools.cache
def _parallel_for() -> Any:
    folder = Path(torch.__file__).parent / "lib"
    names = ("libtorch_cpu.so", "libtorch_cpu.dylib", "torch_cpu.dll")
    # A build that keeps its libraries elsewhere still links them into this extension.
    path = next((folder / name for name in names if (folder / name).exists()), torch._C.__file__)
    function = ctypes.CDLL(str(path)).torch_parallel_for
    function.argtypes = (*[ctypes.c_int64] * 3, _Callback, ctypes.c_void_p)
    return function
