"""A chain's cores as one real tensor, and the scaling that all its jobs share."""

import functools
import importlib
import math
from collections.abc import Callable, Hashable
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from tn2circ.arrays import upload
from tn2circ.engine.switches import may_use_gpu_kernels
from tn2circ.errors import require
from tn2circ.limits import budget
from tn2circ.scaled.floats import float_format

T = TypeVar("T")

_TRITON_DEVICE = "cuda"
_FEW_SPANS = 16  # walking so many takes fewer launches than pairing them
_MAX_INFLATION, _SMALL = 8, 2**22  # of the cores by padding, unless they stay under so many entries
_ENTRY_BYTES = 32  # Z, its gradient and samples keep so much more that they take three budgets
_USABLE = 0.45  # of the exponents below 1, so that a product of two such numbers is normal


class PaddedChain:
    """It takes the arguments of `PackedChain`.

    Attributes:
        cores: (site, left, state, right), padded with zeros, and then with identity sites so
            that they can be paired. A complex entry a + ib is the block [[a, b], [-b, a]].
        num_outputs: in reals.
        sites, columns: the sites that have a variable, and those variables.
    """

    def __init__(self, flat: Tensor, layout: np.ndarray) -> None:
        self._flat, self.is_complex, self._memo = flat, flat.is_complex(), dict[Hashable, Any]()
        self._shape = (rank := int(layout[:, 3].max()), int(layout[:, 2].max()), rank)
        self.num_sites = len(layout)
        self.num_outputs = int(layout[-1, 3]) * (1 + self.is_complex)
        sites = np.flatnonzero(layout[:, 4] >= 0)
        self._layout, self.sites, self.columns = (
            upload(array, flat.device) for array in (layout, sites, layout[sites, 4])
        )
        span = 1 << ((len(layout) - 1) // _FEW_SPANS).bit_length()
        padding = flat.new_zeros(-len(layout) % span, *self._shape)
        padding[:, :, 0].diagonal(0, 1, 2).fill_(1)
        self.cores = torch.cat([torch.cat([flat, flat.new_zeros(1)])[self._places()], padding])
        if self.is_complex:
            blocks = torch.view_as_real(torch.stack([self.cores, self.cores * 1j], 2))
            self.cores = blocks.flatten(1, 2).flatten(3)

    @staticmethod
    def fits(shapes: np.ndarray, dtype: torch.dtype) -> bool:
        """Return whether cores of these shapes stay small enough when they are padded."""
        size = len(shapes) * int(shapes[:, 1].max()) * int(shapes[:, 2].max()) ** 2
        is_compact = size <= max(_SMALL, _MAX_INFLATION * int(shapes.prod(1).sum()))
        return is_compact and size * _ENTRY_BYTES * (1 + 3 * dtype.is_complex) <= budget()

    @functools.cached_property
    def wide(self) -> "Scaled":
        """The cores in double precision, each rescaled."""
        return rescale(self.cores.double(), 3)

    def memo(self, key: Hashable, compute: Callable[[], T]) -> T:
        if key not in self._memo:
            self._memo[key] = compute()
        return self._memo[key]

    def unpad(self, gradient: Tensor) -> Tensor:
        """Turn a finite gradient of `cores` into one of the flat cores."""
        gradient = gradient[: self.num_sites]
        if self.is_complex:
            blocks = gradient.contiguous().unflatten(3, (-1, 2)).unflatten(1, (-1, 2))
            first, second = torch.view_as_complex(blocks).unbind(2)
            gradient = first - second * 1j
        flat = self._flat.new_zeros(len(self._flat) + 1)
        return flat.index_put_((self._places(),), gradient.to(flat.dtype))[:-1]

    def _places(self) -> Tensor:
        """Return where each entry is among the flat cores; all padding is just past their end."""
        offsets, left, states, right, _ = self._layout.T[..., None, None, None]
        i, state, j = (torch.arange(size, device=offsets.device) for size in self._shape)
        i, state = i[:, None, None], state[:, None]
        is_padding = (i >= left) | (state >= states) | (j >= right)
        return (offsets + (i * states + state) * right + j).masked_fill_(
            is_padding, len(self._flat)
        )


class Scaled(NamedTuple):
    """Vectors or matrices, each times 2 to its integer exponent."""

    values: Tensor
    exponents: Tensor

    def rescaled(self) -> "Scaled":
        values, shifts = rescale(self.values, self.values.ndim - self.exponents.ndim)
        return Scaled(values, self.exponents + shifts)

    def interleave(self, odd: "Scaled") -> "Scaled":
        return Scaled(*(torch.stack(pair, 1).flatten(0, 1) for pair in zip(self, odd, strict=True)))


def rescale(values: Tensor, num_axes: int) -> Scaled:
    """Bring the largest entry on the last axes near 1, by a power of two, which is exact."""
    top = torch.linalg.vector_norm(values, math.inf, tuple(range(-num_axes, 0)), keepdim=True)
    mantissa, exponent = top.clamp_(min=torch.finfo(top.dtype).tiny).frexp()
    return Scaled(values * (mantissa / top), exponent.view(values.shape[:-num_axes]))


class Watch:
    """The extreme exponents of a job's numbers. If they stay close, no term has underflowed."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.extremes: list[Tensor] = []
        self._range = int(-_USABLE * float_format(dtype).min_exponent)

    def add(self, values: Tensor) -> None:
        self.extremes += values.frexp().exponent.aminmax()  # that of a zero is 0

    def require(self, condition: Tensor) -> None:
        self.extremes.append(~condition * (2 * self._range))

    def is_sound(self) -> bool:
        """This waits for the device."""
        extremes = [0, *torch.stack(self.extremes).tolist()]
        return max(extremes) - min(extremes) <= self._range


def fused(like: Tensor) -> ModuleType | None:
    """Return the Triton kernels, if the caller has asked for them and they serve this device."""
    if not (may_use_gpu_kernels.get() and like.device.type == _TRITON_DEVICE):
        return None
    require("triton", "triton")
    return importlib.import_module("tn2circ.engine.gpu.triton_walks")
