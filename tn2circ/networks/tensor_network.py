"""Tensor networks on any graph."""

from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch import Tensor

from tn2circ.arrays import ArrayLike, as_finite, check_axes, own_parameters
from tn2circ.limits import collector_paused
from tn2circ.networks.dense import as_list, check_dense
from tn2circ.scaled import Labels, einsum, lift


class TensorNetwork:
    """T[x] = exp(log_scale) * the product of the tensors, summed over all indices but `variables`.

    An index may be on any number of tensors, and twice on one, as in an einsum.

    Args:
        indices: for each tensor, a name for each axis. A string has one name for each letter.
        variables: the open indices, in order.
    """

    @collector_paused()
    def __init__(
        self,
        tensors: Iterable[ArrayLike],
        indices: Iterable[Iterable[Hashable]],
        variables: Iterable[Hashable],
        *,
        log_scale: float = 0.0,
    ) -> None:
        tensors = as_list(tensors, "tensors")
        self.tensors = own_parameters(tensors, [f"Tensor {k}" for k in range(len(tensors))])
        self.indices = [
            _names(names, f"The indices of tensor {k}")
            for k, names in enumerate(as_list(indices, "indices", allows_empty=True))
        ]
        self.variables = _names(variables, "variables")
        self.log_scale = as_finite(log_scale, "log_scale")
        self.sizes = _sizes(self.tensors, self.indices)
        _check_variables(self)

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of states of each variable."""
        return tuple(self.sizes[name] for name in self.variables)

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that all its arrays share."""
        return self.tensors[0].dtype

    def operands(self) -> tuple[list[tuple[Tensor, Labels]], Labels]:
        """Return the tensors with numbered labels, the variables first, and each label's size.

        Traces are taken and bonds of size 1 dropped, so that each label that is no
        variable is on two or more tensors, and none is twice on one.
        """
        numbers = {name: k for k, name in enumerate(dict.fromkeys([*self.variables, *self.sizes]))}
        uses = Counter(name for names in (*self.indices, self.variables) for name in set(names))
        operands, count = [], len(self.variables)
        for tensor, names in zip(self.tensors, self.indices, strict=True):
            strides = Counter[Hashable]()  # a diagonal's stride is the sum of its axes' strides
            for name, stride in zip(names, tensor.stride(), strict=True):
                strides[name] += stride
            axes = [name for name in strides if self.sizes[name] > 1 or numbers[name] < count]
            tensor = tensor.as_strided([self.sizes[k] for k in axes], [strides[k] for k in axes])
            if traced := [axis for axis, name in enumerate(axes) if uses[name] == 1]:
                tensor = tensor.sum(traced)
            operands.append((tensor, tuple([numbers[name] for name in axes if uses[name] > 1])))
        return operands, tuple([self.sizes[name] for name in numbers])

    def dense(self) -> Tensor:
        """Return the whole tensor, scale included."""
        check_dense("The dense tensor of this network", self.shape, self.dtype)
        operands, sizes = self.operands()
        values = einsum(operands, tuple(range(len(self.variables))), sizes)
        if self.log_scale or not isinstance(values, Tensor):
            values = lift(values).times_exp(self.log_scale).to_tensor(self.dtype)
        return values.reshape(self.shape).clone()

    def __repr__(self) -> str:
        return (
            f"TensorNetwork(tensors={len(self.tensors)}, variables={len(self.variables)}, "
            f"max_size={max(self.sizes.values(), default=1)}, dtype={self.dtype})"
        )


def _names(names: Any, what: str) -> tuple[Hashable, ...]:
    if isinstance(names, Iterable) and not isinstance(names, set | frozenset):
        # Tensors hash by identity, so equal numbers in them would be different names.
        listed = tuple([name.tolist() if hasattr(name, "tolist") else name for name in names])
        if all(isinstance(name, Hashable) for name in listed):
            return listed
    raise TypeError(f"{what} must be a list of names, such as strings or integers, not {names!r}.")


def _sizes(tensors: list[Tensor], indices: list[tuple[Hashable, ...]]) -> dict[Hashable, int]:
    if len(indices) != len(tensors):
        raise ValueError(
            f"There are {len(tensors)} tensors, but {len(indices)} lists of indices. "
            "Give one list for each tensor."
        )
    firsts: dict[Hashable, tuple[int, int]] = {}
    for number, (tensor, names) in enumerate(zip(tensors, indices, strict=True)):
        check_axes(tensor, f"Tensor {number}", *map(repr, names))
        for name, size in zip(names, tensor.shape, strict=True):
            first, expected = firsts.setdefault(name, (number, size))
            if size != expected:
                raise ValueError(
                    f"Index {name!r} has size {expected} on tensor {first}, but {size} on tensor "
                    f"{number}. Check the order of those tensors' indices."
                )
    return {name: size for name, (_, size) in firsts.items()}


def _check_variables(network: TensorNetwork) -> None:
    listed = Counter(network.variables)
    for name, count in listed.items():
        if count > 1 or name not in network.sizes:
            fault = f"is listed {count} times" if count > 1 else "is on no tensor"
            raise ValueError(f"The variable {name!r} {fault}. List each open index once.")
    for name, count in Counter(name for names in network.indices for name in names).items():
        if count == 1 and name not in listed and network.sizes[name] > 1:
            raise ValueError(
                f"Index {name!r} is open, because it is on one axis only, but is not among the "
                "variables. List it there, or sum its tensor over that axis."
            )
