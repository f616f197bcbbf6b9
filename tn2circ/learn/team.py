"""The processes that train one model together."""

import atexit
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


class Team:
    """All processes of `torch.distributed`, or this one alone.

    A gradient is a few flat tensors, so one `all_reduce` of each is all that data parallelism
    takes, and it serves EM and sweeps too.
    """

    def __init__(self, is_wanted: bool, device: torch.device) -> None:
        self.rank, self.size, self.device = 0, 1, device
        if not (is_wanted and dist.is_available()):
            return
        if dist.is_torchelastic_launched() and not dist.is_initialized():
            dist.init_process_group(dist.get_default_backend_for_device(device))
            atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
        if dist.is_initialized():
            self.rank, self.size = dist.get_rank(), dist.get_world_size()

    def sum_(self, *tensors: Tensor) -> None:
        """Replace each contiguous tensor by its sum over the processes."""
        for tensor in tensors if self.size > 1 else ():
            dist.all_reduce(tensor)

    def first(self, value: T) -> T:
        """Return the value of process 0."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, src=0)
        return box[0]

    def first_tensor(self, tensor: Tensor) -> Tensor:
        """Return the tensor of process 0, of any shape, on this one's device."""
        return self.first(tensor.cpu()).to(tensor.device) if self.size > 1 else tensor

    def gather(self, value: T) -> list[T]:
        """Return the value of each process."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values
