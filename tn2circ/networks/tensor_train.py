"""Tensor trains, also called matrix product states."""

import copy
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from tn2circ import linalg
from tn2circ.arrays import (
    ArrayLike,
    as_count,
    as_finite,
    as_parameter,
    check_axes,
    check_finite,
    is_sequence,
    random_normal,
    resolve_dtype,
)
from tn2circ.leaves import Leaf
from tn2circ.limits import check_size, collector_paused
from tn2circ.networks.cores import Cores
from tn2circ.networks.dense import as_list, check_dense, contract, middle_of
from tn2circ.scaled.floats import double

_NOISE = 0.1  # the spectral size of a random core's departure from the identity


class TensorTrain(Cores):
    """T[x] = exp(log_scale) * cores[0][:, x[0], :] @ ... @ cores[n - 1][:, x[n - 1], :].

    Args:
        cores: n arrays. The end cores may lack their outer axis, which has size 1.
        layout: the order of each core's left, state and right axes, such as "lrs".
            The attribute `cores` is always "lsr".
        leaves: a feature map for each site, or one for all, as leaves with a unit for each state
            of the core. The site's matrix is then the sum of the core's, weighted by the leaf's
            units at x. None stands for a plain discrete site.

    Attributes:
        truncation_error: a bound on the 2-norm error, relative to the norm of whatever this
            train was truncated from, apart from rounding; 0 if it was not.
    """

    truncation_error = 0.0
    leaves: list[Leaf | None] | None = None

    def __init__(
        self,
        cores: Iterable[ArrayLike],
        *,
        layout: str = "lsr",
        log_scale: float = 0.0,
        leaves: Leaf | Iterable[Leaf | None] | None = None,
    ) -> None:
        super().__init__(cores, layout=layout, log_scale=log_scale)
        self.leaves = None if leaves is None else _site_leaves(leaves, self.shape)

    @classmethod
    @collector_paused()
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
        if not is_sequence(shape):
            raise TypeError(
                f"shape is {shape!r}. Give each site's number of states, as [2] * 6 does."
            )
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

    @classmethod
    def from_dense(
        cls, tensor: ArrayLike, *, max_rank: int | None = None, tol: float = 0.0
    ) -> "TensorTrain":
        """Return the train of a tensor, with a site for each axis, truncated as by `compress`.

        A flat state vector would be one site, so reshape it first, as to `[2] * n`.
        """
        tensor = as_parameter(tensor, "The tensor")
        check_axes(tensor, "The tensor", *(f"site {k}" for k in range(max(1, tensor.ndim))))
        check_size("Splitting this tensor", tensor.shape, double(tensor.dtype).itemsize)
        check_finite(tensor, "The tensor")
        truncation = linalg.Truncation(max_rank, tol, tensor.dtype, tensor.ndim - 1)
        cores, log_norm = linalg.split_dense(tensor, truncation)
        return swept_train(cores, log_norm, tensor.dtype, truncation.error)

    @collector_paused()
    def canonicalize(self, center: int) -> "TensorTrain":
        """Return the same tensor, with isometries on both sides of the site `center`.

        That core has norm 1, so `log_scale` is the log of the tensor's norm.
        """
        cores, n = self.plain_cores("`canonicalize`"), len(self.cores)
        if not (center := as_count(center, "center", minimum=-n)) < n:
            raise ValueError(f"center is {center}. Give one of the sites 0 to {n - 1}.")
        center %= n
        with torch.inference_mode(cores[0].is_cpu):  # small cores are bound by call overhead
            mirrored = [core.permute(2, 1, 0) for core in cores[:center:-1]]
            nodes = _chain(cores[:center]) + _chain(mirrored, center)
            children = (center - 1, -1, n - 2 if mirrored else -1)
            nodes.append(linalg.Node(children, cores[center][..., None]))
            (*sides, root), log_norm = linalg.canonical_form(nodes)
            right = [core.permute(2, 1, 0) for core in reversed(sides[center:])]
        cores = [*sides[:center], root[..., 0], *right]
        return swept_train(cores, self.log_scale + log_norm, self.dtype)

    @collector_paused()
    def compress(self, max_rank: int | None = None, tol: float = 0.0) -> "TensorTrain":
        """Return a train of lower ranks, canonical about its last site, by truncated SVDs.

        Its relative 2-norm error, `truncation_error`, is at most `tol` unless `max_rank`
        forces more. By default only redundant rank goes. It takes O(n d r^3) time.
        """
        truncation = linalg.Truncation(max_rank, tol, self.dtype, len(self.cores) - 1)
        nodes = _chain(self.plain_cores("`compress`"))
        with torch.inference_mode(self.cores[0].is_cpu):
            cores, log_norm = linalg.truncate(nodes, truncation.basis)
        return swept_train(cores, self.log_scale + log_norm, self.dtype, truncation.error)

    @collector_paused()
    def schmidt_values(self) -> list[Tensor]:
        """Return the singular values across each inner bond, descending, with unit 2-norm."""
        cores = self.plain_cores("`schmidt_values`")
        spectra = linalg.train_spectra(cores, range(1, len(cores)))
        if spectra and not spectra[0][0] > 0:
            raise ValueError("This train is 0 everywhere, so it has no Schmidt values.")
        return [(values / values.norm()).to(self.dtype.to_real()) for values in spectra]

    def plain_cores(self, what: str) -> list[Tensor]:
        """Return the cores, if they alone say what the train is."""
        if self.leaves:
            raise ValueError(
                f"{what} needs plain discrete sites, but this train has `leaves`. Use its circuit, "
                "or `TensorTrain(train.cores, log_scale=train.log_scale)` for its coefficients."
            )
        return self.cores

    def dense(self) -> Tensor:
        """Return the whole tensor, scale included."""
        self.plain_cores("`dense`")
        check_dense("The dense tensor of this train", self.shape, self.dtype)

        def join(a: Any, b: Any) -> Any:
            left, right = a.reshape(1, -1, a.shape[2]), b.reshape(1, b.shape[0], -1)
            return (left @ right).reshape(a.shape[0], -1, b.shape[2])

        def formula(cores: list[Any]) -> Any:
            # From both ends, so that no partial product is much larger than the result.
            middle = middle_of(self.shape)
            left, right = functools.reduce(join, cores[:middle]), cores[: middle - 1 : -1]
            return join(left, functools.reduce(lambda b, a: join(a, b), right)) if right else left

        return contract(formula, self.cores, self.log_scale).reshape(self.shape)


MPS = TensorTrain


def swept_train(
    cores: list[Tensor], log_scale: float, dtype: torch.dtype, error: float = 0.0
) -> TensorTrain:
    """Return the train of a sweep's cores, in the dtype of its source."""
    train = TensorTrain.__new__(TensorTrain)  # they are finite, so need no check
    # A copy is an ordinary tensor, also of one from inference mode.
    train.cores = [
        core.to(dtype, copy=True, memory_format=torch.contiguous_format) for core in cores
    ]
    train.log_scale, train.truncation_error = as_finite(log_scale, "The log of the norm"), error
    return train


def _site_leaves(leaves: Any, shape: tuple[int, ...]) -> list[Leaf | None] | None:
    """Return copies of the leaves, each on the variable of its site."""
    listed = list(leaves) if is_sequence(leaves) else [leaves] * len(shape)
    if not all(leaf is None or isinstance(leaf, Leaf) for leaf in listed):
        raise TypeError("leaves must be one leaf of `tn2circ.leaves`, or a list of them and None.")
    if len(listed) != len(shape):
        raise ValueError(f"There are {len(listed)} leaves for {len(shape)} cores. Give one each.")
    is_template = len({leaf.variable for leaf in listed if leaf}) == 1
    for site, leaf in enumerate(listed):
        if leaf and (leaf.num_units != shape[site] or not (is_template or leaf.variable == site)):
            raise ValueError(
                f"Site {site} has {leaf!r}, but needs variable={site} and units={shape[site]}, "
                "the size of its core's state axis."
            )
        if leaf:
            listed[site] = leaf = copy.copy(leaf)
            leaf.variable = site
    return listed if any(listed) else None


def _chain(cores: list[Tensor], first: int = 0) -> list[linalg.Node]:
    """Return cores as a tree whose root is the last, with its nodes numbered from `first`."""
    return [linalg.Node((first + k - 1 if k else -1, -1), core) for k, core in enumerate(cores)]
