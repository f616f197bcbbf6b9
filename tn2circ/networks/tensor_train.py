"""Tensor trains, also called matrix product states."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from tn2circ.arrays import (
    ArrayLike,
    as_count,
    as_finite,
    as_parameter,
    check_axes,
    is_sequence,
    own_parameters,
    random_normal,
    resolve_dtype,
)
from tn2circ.limits import check_size
from tn2circ.networks.dense import as_list, check_dense, contract

_AXES = {"l": "left", "s": "state", "r": "right"}
_NOISE = 0.1  # the spectral size of a random core's departure from the identity


class TensorTrain:
    """T[x] = exp(log_scale) * cores[0][:, x[0], :] @ ... @ cores[n - 1][:, x[n - 1], :].

    Args:
        cores: n arrays. The end cores may lack their outer axis, which has size 1.
        layout: the order of each core's left, state and right axes, such as "lrs".
            The attribute `cores` is always "lsr".
    """

    def __init__(
        self, cores: Iterable[ArrayLike], *, layout: str = "lsr", log_scale: float = 0.0
    ) -> None:
        if not isinstance(layout, str) or sorted(layout) != sorted(_AXES):
            raise ValueError(
                f"layout is {layout!r}. Give the letters l, s and r (left, state, right) "
                'in the order of a core\'s axes, such as "lsr".'
            )
        cores = as_list(cores, "cores")
        names = [f"Core {site}" for site in range(len(cores))]
        ends = {0: "l", len(cores) - 1: "r" if len(cores) > 1 else "lr"}
        arranged = [
            _arrange(as_parameter(core, name), name, layout, ends.get(site, ""))
            for site, (core, name) in enumerate(zip(cores, names, strict=True))
        ]
        _check_ranks(arranged, layout)
        self.cores = own_parameters(arranged, names)
        self.layout = "lsr"
        self.log_scale = as_finite(log_scale, "log_scale")

    @classmethod
    def random(
        cls,
        shape: Sequence[int],
        rank: int | Sequence[int],
        *,
        dtype: torch.dtype | None = None,
        generator: torch.Generator | None = None,
    ) -> "TensorTrain":
        """Return a train that is ready to train: near the uniform state, at any length.

        Args:
            shape: the number of states of each site.
            rank: of every inner bond, or one for each.
        """
        counts = [as_count(count, "Each number of states") for count in as_list(shape, "shape")]
        inner = as_list(rank, "rank", True) if is_sequence(rank) else [rank] * (len(counts) - 1)
        if len(inner) != len(counts) - 1:
            raise ValueError(
                f"rank has {len(inner)} entries, but {len(counts)} sites have "
                f"{len(counts) - 1} bonds. Give one rank for each, or one for all."
            )
        ranks, dtype = [1, *(as_count(r, "rank") for r in inner), 1], resolve_dtype(dtype)
        shapes = list(zip(ranks, counts, ranks[1:], strict=False))
        check_size("This train", [sum(map(math.prod, shapes))], dtype.itemsize, "Lower the rank.")
        cores = []
        for left, states, right in shapes:
            noise = random_normal((left, states, right), dtype, generator)
            eye = torch.eye(left, right, dtype=dtype, device=noise.device)[:, None]
            cores.append((eye + noise * (_NOISE / math.sqrt(max(left, right)))) / math.sqrt(states))
        return cls(cores)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(core.shape[1] for core in self.cores)

    @property
    def ranks(self) -> tuple[int, ...]:
        """The sizes of the n - 1 inner bonds."""
        return tuple(core.shape[2] for core in self.cores[:-1])

    @property
    def dtype(self) -> torch.dtype:
        return self.cores[0].dtype

    def dense(self) -> Tensor:
        """Return the whole tensor, scale included."""
        check_dense("The dense tensor of this train", self.shape, self.dtype)

        def join(a: Any, b: Any) -> Any:
            left, right = a.reshape(1, -1, a.shape[2]), b.reshape(1, b.shape[0], -1)
            return (left @ right).reshape(a.shape[0], -1, b.shape[2])

        def formula(cores: list[Any]) -> Any:
            # From both ends, so that no partial product is much larger than the result.
            sizes = [math.prod(self.shape[:k]) for k in range(len(cores) + 1)]
            middle = min(range(1, len(cores) + 1), key=lambda k: sizes[k] + sizes[-1] // sizes[k])
            left, right = functools.reduce(join, cores[:middle]), cores[: middle - 1 : -1]
            return join(left, functools.reduce(lambda b, a: join(a, b), right)) if right else left

        return contract(formula, self.cores, self.log_scale).reshape(self.shape)

    def __repr__(self) -> str:
        return (
            f"TensorTrain(sites={len(self.cores)}, max_states={max(self.shape)}, "
            f"max_rank={max(self.ranks, default=1)}, dtype={self.dtype})"
        )


MPS = TensorTrain


def _arrange(core: Tensor, name: str, layout: str, optional: str) -> Tensor:
    """Return a core as (left, state, right), with any `optional` axes that it lacks."""
    axes = layout
    if len(optional) == 2 == core.ndim and 1 in core.shape:  # one site, with one of its ends
        core = core.flatten()
    if optional and core.ndim == 3 - len(optional):
        axes = "".join(axis for axis in layout if axis not in optional)
    check_axes(core, name, *(_AXES[axis] for axis in axes))
    if axes == "lsr":
        return core
    missing = "".join(axis for axis in layout if axis not in axes)
    core = core.reshape(*core.shape, *[1] * len(missing))
    return core.permute([(axes + missing).index(axis) for axis in "lsr"])


def _check_ranks(cores: list[Tensor], layout: str) -> None:
    hint = f'The axes were read as "{layout}": if that is wrong, pass `layout=`.'
    for site in range(1, len(cores)):
        if (right := cores[site - 1].shape[2]) != (left := cores[site].shape[0]):
            raise ValueError(
                f"Core {site - 1} has right rank {right}, but core {site} has left rank {left}. "
                f"Neighbours must agree on their bond. {hint}"
            )
    for site, side, rank in (
        (0, "left", cores[0].shape[0]),
        (len(cores) - 1, "right", cores[-1].shape[2]),
    ):
        if rank != 1:
            raise ValueError(
                f"Core {site} has {side} rank {rank}, but the end ranks of a train are 1. "
                f"Contract that axis with its boundary vector. {hint}"
            )
