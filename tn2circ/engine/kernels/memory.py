"""Aligned arrays for the kernels, the large ones from memory that earlier jobs have freed.

A training step needs the same tens of megabytes as the last. Fresh from the system,
their page faults can take longer than the arithmetic.
"""

import collections
import contextlib
import math
import weakref

import numpy as np

from tn2circ.engine.kernels.vectors import VECTOR_BYTES

_MIN_KEPT, _MAX_KEPT = 2**20, 2**25  # bytes of one buffer
_MAX_SPARE = 2**27  # bytes of them all
_spare = collections.deque[np.ndarray]()


def aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Return an array of arbitrary values whose first vector is aligned."""
    size = math.prod(map(int, shape)) * dtype.itemsize
    if _MIN_KEPT <= size <= _MAX_KEPT:
        buffer = _take(size + VECTOR_BYTES)
        memory = np.frombuffer(buffer.data, np.uint8)  # all views keep this array alive
        weakref.finalize(memory, _keep, buffer).atexit = False
    else:
        memory = np.empty(size + VECTOR_BYTES, np.uint8)
    start = -memory.__array_interface__["data"][0] % VECTOR_BYTES
    return memory[start : start + size].view(dtype).reshape(shape)


def _take(size: int) -> np.ndarray:
    # A deque's single operations are atomic, and a lock could deadlock in a finalizer.
    with contextlib.suppress(IndexError):
        for _ in range(len(_spare)):
            if size <= len(buffer := _spare.popleft()) <= 1.25 * size:
                return buffer
            _spare.append(buffer)
    return np.empty(size, np.uint8)


def _keep(buffer: np.ndarray) -> None:
    _spare.append(buffer)
    with contextlib.suppress(IndexError):
        while sum(map(len, _spare.copy())) > _MAX_SPARE:
            _spare.popleft()
