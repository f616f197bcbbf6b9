"""ITensor's HDF5 files: matrix product states, and PastaQ's locally purified density operators."""

import math
import os
from collections import Counter
from typing import Any

import numpy as np

from tn2circ.errors import require
from tn2circ.interop.geometry import chain_cores, simplest
from tn2circ.limits import check_size
from tn2circ.networks import PurifiedTrain, TensorNetwork, TensorRing, TensorTrain

_STATES = ("MPS", "LPDO{MPO}")
_MAX_TEXT = 2**16

Index = tuple[int, int, frozenset[str]]  # its id, prime level and tags, which all must match


def from_itensor(
    path: str | os.PathLike[str], group: str | None = None
) -> TensorTrain | TensorRing | PurifiedTrain | TensorNetwork:
    """Return the MPS or the purified state in an ITensor file.

    Args:
        group: its name, which is needed only if the file holds several.
    """
    h5py = require("h5py", "h5py")
    with open(path, "rb") as stream:
        try:
            with h5py.File(stream, "r") as file:
                return _read(_choose(file, group))
        except (OSError, KeyError, AttributeError, RuntimeError, TypeError, OverflowError) as error:
            raise ValueError(f"This HDF5 file is damaged, or not ITensor's: {error}") from error


def _choose(file: Any, group: str | None) -> Any:
    kinds: dict[str, str] = {}
    groups = [file]
    for parent in groups:  # it grows, but never into one of ITensor's own objects
        for child in (c for c in parent.values() if hasattr(c, "values") and c not in groups):
            if "type" in child.attrs:
                kinds[child.name.strip("/")] = _text(child.attrs["type"])
            else:
                groups.append(child)
    states = [name for name, kind in kinds.items() if kind in _STATES]
    chosen = states if group is None else [name for name in states if name == group.strip("/")]
    if len(chosen) != 1:
        found = ", ".join(f"{name!r} ({kind})" for name, kind in kinds.items()) or "no ITensor data"
        remedy = "Choose an MPS or LPDO with `group`" if states else "Only an MPS or LPDO is read"
        raise ValueError(f"This file holds {found}. {remedy}.")
    return file[chosen[0]]


def _read(state: Any) -> TensorTrain | TensorRing | PurifiedTrain | TensorNetwork:
    is_purified = _text(state.attrs["type"]) != "MPS"
    group, prefix = (state["X"], "MPO") if is_purified else (state, "MPS")
    sites = [_describe(group[f"{prefix}[{k + 1}]"]) for k in range(int(_scalar(group, "length")))]
    check_size("This state", [sum(data.size for data, _ in sites)], 32)
    uses = Counter(index for _, sizes in sites for index in sizes)
    tensors, indices, variables = [], [], []
    for number, (data, sizes) in enumerate(sites):
        values = data[()]
        if "__complex__" in data.attrs:  # as the C++ library writes it
            values = values.reshape(-1).view(np.complex128)
        own = [k for k in sizes if uses[k] == 1 and (sizes[k] > 1 or "Link" not in k[2])]
        legs = [k for k in own if "Purifier" not in k[2]]
        if len(legs) != 1 or len(own) > 1 + is_purified or values.size != math.prod(sizes.values()):
            raise ValueError(
                f"Tensor {number + 1} has {values.size} entries, indices of sizes "
                f"{list(sizes.values())} and {len(own)} open ones. A site has an entry for each "
                "joint value and one open index, or in an LPDO one more, tagged Purifier."
            )
        tensors.append(values.reshape(list(sizes.values()), order="F"))
        indices.append(list[Any](sizes))
        variables += legs + [k for k in own if k not in legs]
        if len(own) < 1 + is_purified:  # a site without a purifier
            tensors[-1] = tensors[-1][..., None]
            indices[-1].append(number)
            variables.append(indices[-1][-1])
    network = TensorNetwork(tensors, indices, variables)
    if not is_purified:
        return simplest(network)
    if not (cores := chain_cores(network, legs_per_site=2)):
        raise ValueError("This LPDO has links between sites that are no neighbours.")
    return PurifiedTrain(cores)


def _describe(tensor: Any) -> tuple[Any, dict[Index, int]]:
    """Return a tensor's data set, still unread, and the size of each index."""
    # "store" is its older name. Without `keys`, a data set in this place would be searched.
    storage = tensor["storage" if "storage" in tensor.keys() else "store"]  # noqa: SIM118
    if not (kind := _text(storage.attrs["type"])).startswith("Dense"):
        raise ValueError(
            f"{tensor.name} has {kind} storage. Block-sparse and diagonal storage are not "
            "supported: write `dense(psi)` instead."
        )
    sizes = {}
    for k in range(int(_scalar(tensor, "inds/length"))):
        index = tensor[f"inds/index_{k + 1}"]
        tags = frozenset(_text(_scalar(index, "tags/tags")).split(","))
        number, level, size = (int(_scalar(index, name)) for name in ("id", "plev", "dim"))
        sizes[number, level, tags] = size
    data = storage["data"]
    if data.dtype.kind not in "iufc" or data.dtype.char in "gG" or data.external or data.is_virtual:
        raise ValueError(f"{data.name} must hold numbers of up to 64 bits, within this file.")
    return data, sizes


def _scalar(group: Any, name: str) -> Any:
    """Return one number or text. A small file can declare a data set of any size."""
    data = group[name]
    if data.size != 1 or data.nbytes > _MAX_TEXT or data.dtype.kind == "c" or data.external:
        raise ValueError(f"{data.name} has shape {data.shape} of {data.dtype}, not one value.")
    return np.ravel(data[()])[0]


def _text(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)
