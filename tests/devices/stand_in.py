"""A stand-in for a GPU: tensors that say they are on torch's meta device, but have values.

torch's own meta and fake tensors have none, and the engine looks at its results. These keep
theirs in CPU memory, refuse what CUDA refuses, and count launches and waits for the device.
"""

import collections
import contextlib
import math
import traceback
import weakref
from unittest import mock

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

DEVICE, CPU = torch.device("meta"), torch.device("cpu")
aten = torch.ops.aten
_ORDERS = np.random.default_rng(0)

_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_PRODUCTS = {aten.mm, aten.bmm, aten.mv, aten.dot, aten.addmm, aten.baddbmm, aten.baddbmm_}
# On CUDA their results, or their checks, have to reach the host.
_WAITING = {
    *(aten._local_scalar_dense, aten.equal, aten.allclose, aten.nonzero, aten.masked_select),
    *(aten._unique2, aten.unique_dim, aten.unique_consecutive, aten.bincount),
    *(aten._linalg_check_errors, aten._linalg_eigh, aten._linalg_svd, aten.linalg_lstsq),
}
_FILLING = {aten.masked_fill.Tensor, aten.masked_fill_.Tensor}  # they read their value on the host


class DeviceTensor(torch.Tensor):
    is_in_kernel = False
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        return torch.Tensor._make_subclass(cls, values, dispatch_device=True)

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func is torch.ops.prim.device.default:
            return CPU if cls.is_in_kernel else DEVICE
        return StandIn().__torch_dispatch__(func, types, args, kwargs)

    # torch does these without the dispatcher, and would lose the values on the meta device.
    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, force=False):
        return self.cpu().numpy(force=True) if force else super().numpy()

    def new_tensor(self, data, dtype=None):
        return torch.tensor(data, dtype=dtype or self.dtype, device=DEVICE)

    def __getitem__(self, index):
        return super().__getitem__(_without_lists(index))

    def __setitem__(self, index, value):
        if not torch.is_tensor(value):
            # With a tensor of indices, CUDA first copies the number from the host.
            parts = tensors_in([_without_lists(index)])
            is_copied = any(part.ndim and part.dtype != torch.bool for part in parts)
            value = self.new_tensor(value) if is_copied else self.new_full((), value)
        super().__setitem__(_without_lists(index), value)

    def __repr__(self):
        return f"DeviceTensor({self.detach().cpu()})"

    def __format__(self, spec):
        return format(self.detach().cpu(), spec)

    def __deepcopy__(self, memo):
        twin = self.detach().clone()
        return torch.nn.Parameter(twin, self.requires_grad) if vars(self) else twin


def _without_lists(index):
    if isinstance(index, tuple):
        return tuple(map(_without_lists, index))
    if isinstance(index, list | range):
        return torch.tensor(index, dtype=None if index else torch.long, device=CPU)
    return index


class StandIn(TorchDispatchMode):
    """Within `with StandIn() as gpu:`, moving a tensor to `DEVICE` keeps its values.

    Attributes:
        launches: how many operations have run there, other than views.
        peak_bytes: the most that its tensors have held at once.
        waits: how often each line of the package has made the host wait for the device.
        recording: if it is a list, operations are added to it, and waiting is an error.
    """

    def __init__(self):
        super().__init__()
        self.launches, self.waits, self.recording = 0, collections.Counter(), None
        self._patches, self._sizes, self._bytes, self.peak_bytes = [], {}, 0, 0

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # or torch imports its compiler, and wraps every operation

    def __enter__(self):
        self._patches.append(patches := contextlib.ExitStack())
        for name in ("tensor", "as_tensor"):
            patches.enter_context(mock.patch(f"torch.{name}", _via_cpu(getattr(torch, name))))
        # `Module.to` would otherwise give a parameter the values, but not the class.
        patches.enter_context(
            mock.patch("torch.__future__._swap_module_params_on_conversion", True)
        )
        return super().__enter__()

    def __exit__(self, *details):
        self._patches.pop().close()
        return super().__exit__(*details)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.prim.device.default:
            return DeviceTensor.__torch_dispatch__(func, types, args)
        kwargs = dict(kwargs or {})
        tensors = tensors_in((*args, *kwargs.values()))
        reads_device = any(isinstance(t, DeviceTensor) for t in tensors)
        target = kwargs.get("device") or (DEVICE if reads_device else CPU)
        if not reads_device and target.type == "cpu":
            return func(*args, **kwargs)
        if torch.is_inference_mode_enabled() and func._can_decompose():  # as autograd would
            with self:
                return func.decompose(*args, **kwargs)
        if _check(func, args, kwargs, tensors, target):
            self._wait(func)
        if self.recording is not None and not all(
            isinstance(t, DeviceTensor) or not t.ndim for t in tensors
        ):
            raise RuntimeError(f"{func} reads the host's memory, which a capture does not allow.")
        self.launches += not func.is_view and "empty" not in func.__name__
        if "device" in kwargs:
            kwargs["device"] = CPU
        result = run(_like_cuda, (func, *args), kwargs)
        result = result if target.type == "cpu" else _on_device(result, tensors)
        if not func.is_view and target.type != "cpu":
            self._count_bytes(tensors_in([result]))
        if self.recording is not None and not func.is_view:
            self.recording.append((func, args, kwargs, result))
        return result

    def _count_bytes(self, tensors):
        for storage in (tensor.untyped_storage() for tensor in tensors):
            if id(storage) not in self._sizes:
                self._sizes[id(storage)] = storage.nbytes()
                self._bytes += storage.nbytes()
                weakref.finalize(storage, self._free, id(storage)).atexit = False
        self.peak_bytes = max(self.peak_bytes, self._bytes)

    def _free(self, key):
        self._bytes -= self._sizes.pop(key)

    def _wait(self, func):
        if self.recording is not None:
            raise RuntimeError(f"{func} waits for the device, which a capture does not allow.")
        frames = (
            f"{frame.f_code.co_filename.partition('/tn2circ/')[2]}:{line}"
            for frame, line in traceback.walk_stack(None)
            if frame.f_globals.get("__name__", "").startswith("tn2circ.")
        )
        if place := next(frames, None):
            self.waits[place] += 1


def tensors_in(values):
    items = [item for v in values for item in (v if type(v) in (list, tuple) else (v,))]
    return [item for item in items if isinstance(item, torch.Tensor)]


def _on_device(result, inputs):
    if isinstance(result, list | tuple):
        return type(result)([_on_device(part, inputs) for part in result])
    is_new = type(result) is torch.Tensor and not any([result is tensor for tensor in inputs])
    return DeviceTensor(result) if is_new else result


def run(func, args, kwargs):
    """Run the CPU's kernel on the values."""
    DeviceTensor.is_in_kernel = True
    try:
        with torch._C._DisableTorchDispatch():
            return func(*args, **kwargs)
    finally:
        DeviceTensor.is_in_kernel = False


def spoil(tensor):
    is_number = tensor.is_floating_point() or tensor.is_complex()
    return tensor.fill_(math.nan if is_number else 117)


def _like_cuda(func, *args, **kwargs):
    """Differ from the CPU where CUDA may: rounding, the order of atomic sums, signs, strides."""
    op = func.overloadpacket
    is_division = op in (aten.div, aten.div_) and not kwargs and args[0].is_floating_point()
    if is_division and not isinstance(args[1], DeviceTensor):
        inverse = torch.as_tensor(args[1], dtype=args[0].dtype, device=CPU).reciprocal()
        return (aten.mul if op is aten.div else aten.mul_).Tensor(args[0], inverse)
    if op in (aten.index_add, aten.index_add_):
        target, axis, index, terms = args
        order = torch.from_numpy(_ORDERS.permutation(len(index)))
        args = target, axis, index.index_select(0, order), terms.index_select(axis, order)
    result = func(*args, **kwargs)
    if op is aten._linalg_svd and result[0].ndim > 1:
        result[0][..., ::2].neg_(), result[2][..., ::2, :].neg_()
        return *result[:2], result[2].contiguous()
    return spoil(result) if "empty" in func.__name__ else result


def _check(func, args, kwargs, tensors, target):
    """Raise where CUDA would, and return whether the host would wait."""
    op, hosts = func.overloadpacket, [t for t in tensors if not isinstance(t, DeviceTensor)]
    if any(t.is_meta for t in hosts):
        raise RuntimeError(f"{func} got a tensor without values.")
    if op is aten._to_copy:
        return target.type == "cpu" or (bool(hosts) and not kwargs.get("non_blocking"))
    if op is aten.copy_:
        return bool(hosts)
    if op in _INDEXING:
        indices = [t for t in args[1] if t is not None]
        strays = [t for t in hosts if t is args[0] or (t.ndim and all(t is not k for k in indices))]
    else:
        indices, takes_scalars = [], torch.Tag.pointwise in func.tags or op is aten.fill_
        is_written = func._schema.is_mutable and any(t is args[0] for t in hosts)
        strays = [t for t in hosts if t.ndim or is_written or not takes_scalars]
    if strays and "like" not in func.__name__ and "new_" not in func.__name__:
        raise RuntimeError(f"{func} got tensors on both the device and the CPU.")
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"{func} got a generator of the CPU.")
    if op in _PRODUCTS and not (args[0].is_floating_point() or args[0].is_complex()):
        raise RuntimeError(f"CUDA has no {func} for {args[0].dtype}.")
    is_unsized = func is aten.repeat_interleave.Tensor and kwargs.get("output_size") is None
    is_slow_index = any(t.dtype == torch.bool or not isinstance(t, DeviceTensor) for t in indices)
    return op in _WAITING or func in _FILLING or is_unsized or is_slow_index


def _via_cpu(make):
    def wrapper(data, *args, device=None, **options):
        if device is None or torch.device(device).type != "meta" or torch.is_tensor(data):
            return make(data, *args, device=device, **options)
        return make(data, *args, device=CPU, **options).to(device)

    return wrapper
