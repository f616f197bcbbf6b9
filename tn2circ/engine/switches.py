"""What a caller allows the engine to use, in its own thread or task."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

# A caller with only seconds to spend cannot risk the kernels' first compilation.
may_compile = ContextVar("may_compile", default=True)
may_use_gpu_kernels = ContextVar("may_use_gpu_kernels", default=False)


@contextlib.contextmanager
def gpu_kernels(enabled: bool = True) -> Iterator[None]:
    """Within this block, let models on a GPU use the Triton kernels and CUDA graphs.

    They have not yet run on a GPU, so the default there is plain torch. A backward pass
    follows the choice of its forward pass. Models on the CPU are not affected.
    """
    token = may_use_gpu_kernels.set(enabled)
    try:
        yield
    finally:
        may_use_gpu_kernels.reset(token)
