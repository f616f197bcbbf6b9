"""What trains, rings and purified trains share: a list of cores, each bonded to the next."""

from collections.abc import Iterable

import torch
from torch import Tensor

from tn2circ.arrays import ArrayLike, as_finite, as_parameter, check_axes, own_parameters
from tn2circ.limits import collector_paused
from tn2circ.networks.dense import as_list

_ROLES = {"l": "left", "s": "state", "h": "hidden", "r": "right"}


class Cores:
    """The checked `cores` of a line of sites, and the `log_scale` that multiplies their product."""

    layout = "lsr"
    _IS_CLOSED = False

    @collector_paused()
    def __init__(
        self, cores: Iterable[ArrayLike], *, layout: str = "lsr", log_scale: float = 0.0
    ) -> None:
        if not isinstance(layout, str) or sorted(layout) != sorted(self.layout):
            letters, roles = ", ".join(self.layout[:-1]), ", ".join(_ROLES[k] for k in self.layout)
            raise ValueError(
                f"layout is {layout!r}. Give the letters {letters} and r ({roles}) "
                f'in the order of a core\'s axes, such as "{self.layout}".'
            )
        cores = as_list(cores, "cores")
        names = [f"Core {site}" for site in range(len(cores))]
        ends = {} if self._IS_CLOSED else {0: "l", len(cores) - 1: "r" if len(cores) > 1 else "lr"}
        arranged = [
            _arrange(as_parameter(core, name), name, layout, self.layout, ends.get(site, ""))
            for site, (core, name) in enumerate(zip(cores, names, strict=True))
        ]
        _check_ranks(arranged, layout, self._IS_CLOSED)
        self.cores = own_parameters(arranged, names)
        self.log_scale = as_finite(log_scale, "log_scale")

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of states of each site."""
        return tuple(core.shape[1] for core in self.cores)

    @property
    def ranks(self) -> tuple[int, ...]:
        """The size of the bond after each site: n - 1 of them, or n for a ring."""
        return tuple(core.shape[-1] for core in self.cores[: None if self._IS_CLOSED else -1])

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that all its arrays share."""
        return self.cores[0].dtype

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}(sites={len(self.cores)}, max_states={max(self.shape)}, "
            f"max_rank={max(self.ranks, default=1)}, dtype={self.dtype})"
        )


def _arrange(core: Tensor, name: str, layout: str, order: str, optional: str) -> Tensor:
    """Return a core with its axes in `order`, and any `optional` ones that it lacks."""
    axes = layout
    if len(optional) == 2 == core.ndim == len(order) - 1 and 1 in core.shape:
        core = core.flatten()  # one site, with one of its ends
    if optional and core.ndim == len(order) - len(optional):
        axes = "".join(axis for axis in layout if axis not in optional)
    check_axes(core, name, *(_ROLES[axis] for axis in axes))
    if axes == order:
        return core
    missing = "".join(axis for axis in layout if axis not in axes)
    core = core.reshape(*core.shape, *[1] * len(missing))
    return core.permute([(axes + missing).index(axis) for axis in order])


def _check_ranks(cores: list[Tensor], layout: str, is_closed: bool) -> None:
    hint = f'The axes were read as "{layout}": if that is wrong, pass `layout=`.'
    for site in range(0 if is_closed else 1, len(cores)):
        if (right := cores[site - 1].shape[-1]) != (left := cores[site].shape[0]):
            raise ValueError(
                f"Core {(site - 1) % len(cores)} has right rank {right}, but core {site} has left "
                f"rank {left}. Neighbours must agree on their bond. {hint}"
            )
    for site, side, rank in (
        (0, "left", cores[0].shape[0]),
        (len(cores) - 1, "right", cores[-1].shape[-1]),
    ):
        if rank != 1 and not is_closed:
            raise ValueError(
                f"Core {site} has {side} rank {rank}, but the end ranks of a train are 1. "
                f"Contract that axis with its boundary vector, or use a TensorRing. {hint}"
            )
