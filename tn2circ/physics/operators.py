"""The matrices and MPOs that users pass, checked, and the Pauli ones."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tn2circ.arrays import (
    DTYPES,
    ArrayLike,
    as_parameter,
    as_tensor,
    check_axes,
    check_finite,
    resolve_dtype,
)
from tn2circ.convert.sources import mpo_readers, reader_of
from tn2circ.errors import format_variables
from tn2circ.networks.dense import as_list
from tn2circ.physics.states import State

_PAULI: dict[str, list] = {
    "I": [[1, 0], [0, 1]],
    "X": [[0, 1], [1, 0]],
    "Y": [[0, -1j], [1j, 0]],
    "Z": [[1, 0], [0, -1]],
}
_MPO_AXES = ("left", "out", "in", "right")


def pauli(name: str, *, dtype: torch.dtype | None = None) -> Tensor:
    """Return the matrix "I", "X", "Y" or "Z". That of "Y" is complex, whatever `dtype` is."""
    if not isinstance(name, str) or name.upper() not in _PAULI:
        raise ValueError(f'{name!r} names no Pauli matrix. Give one of "I", "X", "Y" and "Z".')
    dtype = resolve_dtype(dtype)
    dtype = dtype.to_complex() if name.upper() == "Y" else dtype
    return torch.tensor(_PAULI[name.upper()], dtype=dtype, device="cpu")


def pauli_bases(*, dtype: torch.dtype | None = None) -> Tensor:
    """Return the eigenvectors of X, Y and Z as complex (basis, state, outcome).

    Outcome 0 has the eigenvalue +1, and outcome 1 has -1.
    """
    h = math.sqrt(0.5)
    vectors = [[[h, h], [h, -h]], [[h, h], [1j * h, -1j * h]], [[1, 0], [0, 1]]]
    return torch.tensor(vectors, dtype=resolve_dtype(dtype).to_complex(), device="cpu")


def read_arrays(arrays: Sequence[ArrayLike], names: Sequence[str], state: State) -> list[Tensor]:
    """Return finite tensors on the state's device, through which gradients still flow.

    An array that is there several times becomes one tensor.
    """
    known: dict[int, tuple[Tensor, str]] = {}
    for array, name in zip(arrays, names, strict=True):
        if id(array) not in known:
            tensor = as_tensor(array, name)
            dtype = tensor.dtype if tensor.dtype in DTYPES else as_parameter(tensor, name).dtype
            tensor = tensor.to(state.circuit.device, dtype, non_blocking=tensor.is_cpu)
            known[id(array)] = tensor, name
    if known and not torch.stack([t.detach().sum() for t, _ in known.values()]).isfinite().all():
        for tensor, name in known.values():
            check_finite(tensor.detach(), name)
    return [known[id(array)][0] for array in arrays]


def for_each_site(operator: object, sites: Sequence[int], name: str) -> list:
    """Return what each site gets of one operator for all, or of a mapping from sites."""
    if not isinstance(operator, Mapping):
        return [operator] * len(sites)
    if missing := [site for site in sites if site not in operator]:
        raise ValueError(
            f"`{name}` has no entry for the sites {format_variables(missing)}. "
            "Give one for each site, or one array for all."
        )
    return [operator[site] for site in sites]


def read_matrices(matrices: Sequence, sites: Sequence[int], state: State) -> list[Tensor]:
    """Return each site's matrix as (in, out). What several sites share stays one tensor."""
    named = functools.cache(functools.partial(pauli, dtype=state.circuit.dtype))
    arrays = [named(matrix) if isinstance(matrix, str) else matrix for matrix in matrices]
    names = [f"The matrix on site {site}" for site in sites]
    tensors = read_arrays(arrays, names, state)
    for tensor, name, site in zip(tensors, names, sites, strict=True):
        if tensor.shape != (size := state.num_states[site], size):
            check_axes(tensor, name, "out", "in")
            raise ValueError(
                f"{name} has shape {tuple(tensor.shape)}, but that site has {size} states. "
                f"Give it a {size} x {size} matrix."
            )
    return list(map(functools.cache(torch.t), tensors))


def read_mpo(mpo: Any, state: State) -> list[Tensor]:
    """Return an MPO's cores as (left, out, in, right), one for each site in order."""
    reader = reader_of(mpo, mpo_readers)
    arrays, sites = reader(mpo) if reader else as_list(mpo, "mpo"), state.sites()
    if len(arrays) != len(sites):
        raise ValueError(
            f"The MPO has {len(arrays)} cores, but the state has {len(sites)} sites. "
            "Give one core for each site, with an identity where it does not act."
        )
    names, cores, rank = [f"MPO core {number}" for number in range(len(sites))], [], 1
    for core, name, site in zip(read_arrays(arrays, names, state), names, sites, strict=True):
        shape, size = tuple(core.shape), state.num_states[site]
        is_first, is_last = site == sites[0], site == sites[-1]
        if is_last and core.ndim in (3, 3 - is_first):
            core = core[..., None]
        if is_first and core.ndim == 3:
            core = core[None]
        check_axes(core, name, *_MPO_AXES)
        if core.shape != (rank, size, size, right := 1 if is_last else core.shape[3]):
            raise ValueError(
                f"{name} has shape {shape}, but needs ({rank}, {size}, {size}, "
                f"{right if is_last else 'any'}): its axes are ({', '.join(_MPO_AXES)}), "
                "neighbours agree on their bond, and the end bonds are 1. Permute its axes, or "
                "contract an end with its boundary vector."
            )
        cores.append(core)
        rank = right
    return cores


def with_identity(cores: list[Tensor]) -> list[Tensor] | None:
    """Return an MPO whose last bond also gives the identity, if that comes for free.

    It does for a sum of local terms, in which the first or the last state of each bond stands
    for no term having started yet.
    """
    distinct = {id(core): core for core in cores[:-1]}.values()
    if any([core.requires_grad for core in distinct]):
        return None

    @functools.cache
    def column(left: int, size: int, state: int) -> Tensor:
        values = cores[-1].new_zeros(left, size, size)
        values[state].fill_diagonal_(1)
        return values

    for state in (0, -1):
        found = [core[..., state].flatten() for core in distinct]
        wanted = [column(*core.shape[:2], state).flatten() for core in distinct]
        if not found or torch.cat(found).equal(torch.cat(wanted)):
            last = column(*cores[-1].shape[:2], state)[..., None]
            return [*cores[:-1], torch.cat([cores[-1], last], 3)]
    return None
