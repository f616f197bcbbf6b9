"""quimb: matrix product states, open or cyclic, PEPS, gate circuits, general networks, MPOs."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tn2circ.convert import to_network
from tn2circ.convert.sources import Source, mpo_readers, readers
from tn2circ.errors import require
from tn2circ.interop.exports import arrays_and_rest, own_format
from tn2circ.interop.geometry import chain_cores, grid_width, lattice, simplest
from tn2circ.limits import check_size, collector_paused
from tn2circ.networks import TensorNetwork, TensorRing, TensorTrain
from tn2circ.scaled import share_scale

_LN10 = math.log(10)


@collector_paused()
def from_quimb(
    network: Any, output_inds: Sequence[str] | None = None
) -> TensorTrain | TensorRing | TensorNetwork:
    """Return quimb's network, tensor or gate circuit as a train or ring, if it is one.

    Args:
        output_inds: the open indices, in the order of the variables. By default they are a
            state's site indices, or else `outer_inds()`. Others are summed, as quimb does.
    """
    qtn = require("quimb.tensor", "quimb")
    if hasattr(network, "apply_gates"):  # its kinds of circuit share no exported class
        network = network.psi
    if isinstance(network, qtn.Tensor):
        network = qtn.TensorNetwork([network])
    if not isinstance(network, qtn.TensorNetwork):
        raise TypeError(
            f"Cannot convert a {type(network).__name__}. Pass a TensorNetwork, Tensor or Circuit "
            "of quimb.tensor. For a dense array, use TensorTrain.from_dense."
        )
    variables = _open_indices(network) if output_inds is None else list(output_inds)
    return simplest(_as_network(network, variables))


def _as_network(network: Any, variables: list[str]) -> TensorNetwork:
    summed = set(network.outer_inds()).difference(variables)
    tensors = [t.data for t in network.tensors]
    if foreign := [type(array).__name__ for array in tensors if hasattr(array, "blocks")]:
        raise TypeError(f"Cannot convert the block-sparse {foreign[0]}. Make the arrays dense.")
    indices = [t.inds for t in network.tensors]
    for name in sorted(summed):
        tensors.append(np.ones(network.ind_size(name), np.float32))
        indices.append((name,))
    log_scale = float(network.exponent) * _LN10
    return TensorNetwork(tensors, indices, variables, log_scale=log_scale)


def _open_indices(network: Any) -> list[str]:
    outer, name = list(network.outer_inds()), type(network).__name__
    remedy = "List the open indices in order: interop.from_quimb(network, output_inds)."
    if hasattr(network, "upper_inds"):
        raise ValueError(f"A {name} is an operator, not a state. {remedy}")
    if hasattr(network, "site_inds"):
        sites = [index for index in network.site_inds if index in network.ind_map]
        if extra := [k for k in set(outer).difference(sites) if network.ind_size(k) > 1]:
            raise ValueError(f"This {name} has the open index {min(extra)!r} at no site. {remedy}")
        return sites
    if hyper := [index for index, owners in network.ind_map.items() if len(owners) > 2]:
        raise ValueError(f"The hyper-index {hyper[0]!r} may be open or summed. {remedy}")
    return outer


def _read_mpo(mpo: Any) -> list[torch.Tensor]:
    cores = None
    if hasattr(mpo, "upper_ind"):  # the upper index is the row
        legs = [k for s in mpo.gen_sites_present() for k in (mpo.upper_ind(s), mpo.lower_ind(s))]
        cores = chain_cores(network := _as_network(mpo, legs), legs_per_site=2)
    if not cores:
        raise TypeError(
            f"quimb's {type(mpo).__name__} is no MPO. Pass a MatrixProductOperator with one "
            "tensor for each site."
        )
    if (width := len(cores[0])) > 1:  # a cyclic one carries its closing bond along
        check_size("This cyclic MPO, as an open one,", [width**2, sum(map(torch.numel, cores))], 16)
        eye = torch.eye(width, dtype=network.dtype, device=cores[0].device)
        cores = [torch.kron(eye[:, None, None], core.contiguous()) for core in cores]
        cores[0] = cores[0][:: width + 1].sum(0, keepdim=True)
        cores[-1] = cores[-1][..., :: width + 1].sum(3, keepdim=True)
    return share_scale(cores, network.log_scale, network.dtype)


@collector_paused()
def to_quimb(network: Source) -> Any:
    """Return a `MatrixProductState`, cyclic for a ring, a `PEPS` for a grid, or a general state.

    Its arrays are numpy's. Variable i is the index `k{i}`, or in a PEPS `k{row},{column}`.
    """
    qtn, network = require("quimb.tensor", "quimb"), own_format(network)
    if isinstance(network, TensorNetwork):
        network = simplest(network)
    if not isinstance(network, TensorTrain | TensorRing):
        return _general(network if isinstance(network, TensorNetwork) else to_network(network), qtn)
    arrays, rest = arrays_and_rest(network.cores, network.log_scale)
    if isinstance(network, TensorTrain):  # three axes at an end would mean a ring
        arrays[0] = arrays[0][0]
        arrays[-1] = arrays[-1][..., 0]
    state = qtn.MatrixProductState(arrays, shape="lpr")
    state.exponent = rest / _LN10
    return state


def _general(network: TensorNetwork, qtn: Any) -> Any:
    n, found = len(network.variables), lattice(network)
    width = grid_width(found[1], n) if found else None
    sites = ["{},{}".format(*divmod(k, width)) if width else str(k) for k in range(n)]
    names = {index: qtn.rand_uuid() for index in network.sizes}
    names |= {index: f"k{site}" for index, site in zip(network.variables, sites, strict=True)}
    tags = {index: [f"I{site}"] for index, site in zip(network.variables, sites, strict=True)}
    for k, index in enumerate(network.variables if width else ()):
        tags[index] += map(str.format, ("X{}", "Y{}"), divmod(k, width or 1))
    arrays, rest = arrays_and_rest(network.tensors, network.log_scale)
    state = qtn.TensorNetwork(
        qtn.Tensor(array, [names[k] for k in axes], [tag for k in axes for tag in tags.get(k, ())])
        for array, axes in zip(arrays, network.indices, strict=True)
    )
    state.exponent = rest / _LN10
    if width:
        ids = {"site_ind_id": "k{},{}", "site_tag_id": "I{},{}", "x_tag_id": "X{}"}
        return state.view_as_(qtn.PEPS, Lx=n // width, Ly=width, y_tag_id="Y{}", **ids)
    # quimb does not export this class, and its module differs between releases.
    (kind,) = (k for k in qtn.PEPS.__mro__ if k.__name__ == "TensorNetworkGenVector")
    return state.view_as_(kind, sites=tuple(range(n)), site_ind_id="k{}", site_tag_id="I{}")


readers["quimb"], mpo_readers["quimb"] = from_quimb, _read_mpo
