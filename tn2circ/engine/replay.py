"""CUDA graphs: a pass that is bound by its launches is recorded once, and replayed as one.

Off the CPU, a pass launches the same operations whatever its inputs hold. So a recording
reads its own copies of the parameters and rows, and serves until their shapes change.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from tn2circ.engine import steps
from tn2circ.engine.plan import Plan
from tn2circ.engine.store import Snapshot
from tn2circ.engine.switches import may_use_gpu_kernels

T = TypeVar("T")

_DEVICE_TYPE = "cuda"
_LAUNCH_WORK = 2**30  # a step with more multiply-adds hides its launches
_PLAIN_CALLS = 2  # before a recording, which a job that is not repeated would not repay
_MAX_KEPT = 8  # for each plan; each holds the memory of its pass


class _Recording(NamedTuple):
    graph: "torch.cuda.CUDAGraph"
    inputs: list[Tensor]
    result: Any


def replayed(
    plan: Plan, name: tuple, run: Callable[..., T], snapshot: Snapshot, x: Tensor, *more: Tensor
) -> T | None:
    """Return `run(snapshot, x, *more)` by a replay, or None if the caller should run it.

    `run` must not wait for the device. The next replay overwrites the tensors in its result.
    """
    if not (may_use_gpu_kernels.get() and snapshot.device.type == _DEVICE_TYPE and _suits(plan, x)):
        return None
    inputs = [*snapshot.flats, x, *more]
    owner = threading.get_ident(), torch.cuda.current_stream(snapshot.device)
    key = name, owner, tuple(snapshot.log_scales), *[(t.shape, t.dtype) for t in inputs]
    known = plan.recordings.pop(key, 0)
    if known == _PLAIN_CALLS:
        known = _record(run, snapshot, inputs)
    plan.recordings[key] = known + 1 if isinstance(known, int) else known
    for oldest in list(plan.recordings)[:-_MAX_KEPT]:
        plan.recordings.pop(oldest, None)
    if isinstance(known, int):
        return None
    for own, tensor in zip(known.inputs, inputs, strict=True):
        own.copy_(tensor)
    known.graph.replay()
    return known.result


def _suits(plan: Plan, x: Tensor) -> bool:
    shared, per_row = plan.num_operations
    kinds = plan.kinds
    # A chain's own job, and the draw of a continuous variable, look at their results on the way.
    waits = steps.Delegate in kinds or {steps.Call, steps.Evaluate} <= kinds
    return not waits and shared + len(x) * per_row < _LAUNCH_WORK * len(plan.steps)


@torch.inference_mode(False)  # later calls write to the inputs, in any mode
@torch.no_grad()
def _record(run: Callable[..., Any], snapshot: Snapshot, inputs: Sequence[Tensor]) -> _Recording:
    copies, count = [tensor.clone() for tensor in inputs], len(snapshot.flats)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(snapshot.device)
    stream.wait_stream(torch.cuda.current_stream(snapshot.device))
    with torch.cuda.stream(stream):  # cuBLAS sets itself up for each stream, which is no launch
        run(snapshot.with_flats(copies[:count]), *copies[count:])
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        result = run(snapshot.with_flats(copies[:count]), *copies[count:])
    return _Recording(graph, copies, result)
