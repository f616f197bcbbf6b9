"""CUDA graphs: a pass that is bound by its launches is recorded once, and replayed as one.

Off the CPU, a pass launches the same operations whatever its inputs hold. So a recording
reads its own copies of the parameters and rows, and serves until their shapes change.

The recordings of one thread and stream share a memory pool. They would share cuBLAS's workspace
anyway, and recent versions of torch free that with any one graph of its stream.
"""

import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from tn2circ.engine import steps
from tn2circ.engine.plan import Plan
from tn2circ.engine.store import Snapshot
from tn2circ.engine.switches import may_use_gpu_kernels
from tn2circ.limits import budget, collector_paused

T = TypeVar("T")

_DEVICE_TYPE = "cuda"
_LAUNCH_WORK = 2**30  # a step with more multiply-adds hides its launches
_PLAIN_CALLS = 2  # before a recording, which a job that is not repeated would not repay
_MAX_KEPT = 8  # for each plan
_MAX_BUDGETS = 4  # once the inputs and results of all recordings take so many, none is added


@dataclass(eq=False)
class _Recording:
    graph: "torch.cuda.CUDAGraph"
    stream: "torch.cuda.Stream"
    owner: Hashable
    inputs: list[Tensor]
    result: Any
    num_bytes: int


_live = weakref.WeakSet[_Recording]()
_lock = threading.Lock()  # torch allows one capture at a time in a process


def replayed(
    plan: Plan, name: tuple, run: Callable[..., T], snapshot: Snapshot, x: Tensor, *more: Tensor
) -> T | None:
    """Return `run(snapshot, x, *more)` by a replay, or None if the caller should run it.

    `run` must not wait for the device. The next replay of any pass overwrites its result.
    """
    if not (may_use_gpu_kernels.get() and snapshot.device.type == _DEVICE_TYPE and _suits(plan, x)):
        return None
    inputs = [*snapshot.flats, x, *more]
    owner = threading.get_ident(), torch.cuda.current_stream(snapshot.device)
    key = name, owner, tuple(snapshot.log_scales), *[(t.shape, t.dtype) for t in inputs]
    known = plan.recordings.pop(key, 0)
    if known == _PLAIN_CALLS:
        with _lock:
            known = _record(run, snapshot, inputs, owner) or 0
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
def _record(
    run: Callable[..., Any], snapshot: Snapshot, inputs: Sequence[Tensor], owner: Hashable
) -> _Recording | None:
    if sum(other.num_bytes for other in _live) > _MAX_BUDGETS * budget():
        return None
    kin = next((other for other in _live if other.owner == owner), None)
    stream = kin.stream if kin else torch.cuda.Stream(snapshot.device)
    graph, pool = torch.cuda.CUDAGraph(), kin.graph.pool() if kin else None
    count = len(snapshot.flats)
    # This sets up libraries and caches. On `stream` it would leave a workspace outside the pool.
    run(snapshot.with_flats(inputs[:count]), *inputs[count:])
    with collector_paused():  # freeing an old graph would break the capture
        before = torch.cuda.memory_allocated(snapshot.device)
        copies = [tensor.clone() for tensor in inputs]
        with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            result = run(snapshot.with_flats(copies[:count]), *copies[count:])
        num_bytes = torch.cuda.memory_allocated(snapshot.device) - before
    _live.add(recording := _Recording(graph, stream, owner, copies, result, num_bytes))
    return recording
