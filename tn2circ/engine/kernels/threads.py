"""A pool for kernels, as large as torch's own."""

import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

T = TypeVar("T")
R = TypeVar("R")

_MIN_WORK = 2**23  # multiply-adds that repay waking a thread


def num_workers(work: float) -> int:
    """Return how many threads a job of this many multiply-adds should use."""
    return max(1, min(torch.get_num_threads(), int(work // _MIN_WORK)))


def run(task: Callable[[T], R], items: Sequence[T], workers: int) -> list[R]:
    """Return `task` of each item, on this thread and up to `workers - 1` others."""
    workers = max(1, min(workers, len(items)))

    def share(worker: int) -> list[R]:
        return [task(item) for item in items[worker::workers]]

    futures = [_pool(torch.get_num_threads()).submit(share, k) for k in range(1, workers)]
    shares = [share(0), *(future.result() for future in futures)]
    return [shares[k % workers][k // workers] for k in range(len(items))]


@functools.lru_cache(maxsize=1)
def _pool(num_threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max(1, num_threads - 1), thread_name_prefix="tn2circ")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)  # a child has none of the threads
