"""TeNPy: finite matrix product states, in any form, with or without charges, pure or purified."""

import itertools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from tn2circ.convert.sources import Source, readers
from tn2circ.errors import require
from tn2circ.interop.exports import as_train
from tn2circ.linalg.truncation import svd
from tn2circ.networks import PurifiedTrain, TensorTrain
from tn2circ.scaled.floats import double

_NOISE, _LEAK = 4, 1000  # in epsilons: a Schmidt value that is rounding; all such at one bond


def to_tenpy(network: Source, sites: Any = None) -> Any:
    """Return a finite `MPS` in canonical form, with the same amplitudes; `norm` holds the norm.

    Args:
        sites: one TeNPy `Site` for each variable, or one for all; by default they have no
            charges. If they conserve a charge, the state must have a definite one.
    """
    tenpy, train = require("tenpy", "physics-tenpy"), as_train(network)
    if sites is None:
        sites = [tenpy.Site(tenpy.LegCharge.from_trivial(count)) for count in train.shape]
    sites = list(sites) if isinstance(sites, Iterable) else [sites] * len(train.shape)
    if not all(isinstance(site, tenpy.Site) for site in sites):
        raise TypeError("sites must be TeNPy Site objects, such as model.lat.mps_sites().")
    if (dims := tuple(site.dim for site in sites)) != train.shape:
        raise ValueError(
            f"The sites have {dims} states, but the network has {train.shape}. "
            "Give one site for each variable, with as many states."
        )
    # Schmidt values need an orthonormal basis on their right, and TeNPy works in double precision.
    cores = [core.to(double(train.dtype)) for core in train.cores]
    canonical = TensorTrain(cores, log_scale=train.log_scale).canonicalize(0)
    arrays = [core.numpy(force=True) for core in canonical.cores]
    size = np.linalg.norm(arrays[0])
    log_norm = math.log(size) + canonical.log_scale if size else -math.inf
    if not math.log(np.finfo(float).tiny) < log_norm < math.log(np.finfo(float).max):
        raise ValueError(
            f"This state has the norm exp({log_norm:.6g}), which TeNPy cannot hold. "
            "Rescale it through its `log_scale`, unless it is zero."
        )
    arrays[0] = arrays[0] / size
    stored = [a[:, np.argsort(_positions(s))] for a, s in zip(arrays, sites, strict=True)]
    blocks = _sort_into_sectors(stored, sites, torch.finfo(train.dtype).eps)
    state = tenpy.MPS.from_Bflat(sites, blocks, permute=False, unit_cell_width=len(sites))
    state.norm = math.exp(log_norm)
    return state


def _sort_into_sectors(cores: list[np.ndarray], sites: list[Any], eps: float) -> list[np.ndarray]:
    """Return a right-canonical state as (state, left, right), with a charge for each bond index."""
    info = sites[0].leg.chinfo
    carry: np.ndarray = np.ones((1, 1))
    charges: np.ndarray = np.zeros((1, info.qnumber), int)
    blocks = []
    for number, (core, site) in enumerate(zip(cores, sites, strict=True)):
        matrix = np.tensordot(carry, core, 1).reshape(-1, core.shape[2])
        joint = charges[:, None] + site.leg.to_qflat() * site.leg.qconj
        joint = info.make_valid(joint.reshape(len(matrix), info.qnumber))
        values, vectors = [], []
        for charge in sorted(set(map(tuple, joint))):
            rows = (joint == charge).all(1)
            u, s = svd(torch.from_numpy(matrix[rows]))
            values += s.tolist()
            vectors += [(charge, rows, column) for column in u.numpy(force=True).T]
        # With a definite charge, the sectors' ranks add up to no more than the bond's.
        largest = np.argsort(values)[::-1][: core.shape[2]]
        if (leak := np.linalg.norm(np.delete(values, largest))) > _LEAK * eps:
            raise ValueError(
                f"The sites conserve {', '.join(info.names)}, but this state has no definite "
                f"charge: {leak:.2g} of its norm lies in other sectors at site {number}. "
                "Use sites with `conserve=None`."
            )
        kept = [vectors[k] for k in sorted(largest) if values[k] > _NOISE * np.finfo(float).eps]
        basis = np.zeros((len(matrix), len(kept)), matrix.dtype)
        for k, (_, rows, column) in enumerate(kept):
            basis[rows, k] = column
        blocks.append(basis.reshape(len(carry), site.dim, -1).swapaxes(0, 1))
        carry, charges = basis.conj().T @ matrix, np.array([charge for charge, *_ in kept], int)
    blocks[-1] = blocks[-1] * (carry / abs(carry))  # the phase
    return blocks


def _positions(site: Any) -> np.ndarray:
    """Return where a site stores each of its states, in their order before sorting by charge."""
    if not hasattr(site, "sites"):  # no GroupedSite
        return np.argsort(site.perm)
    if site.charges != "same":
        raise ValueError(
            f"Cannot order the states of a GroupedSite with charges={site.charges!r}. "
            "Give its sites the same charges with `set_common_charges` first."
        )
    joint_states = itertools.product(*map(_positions, site.sites))
    return np.array([site.leg.map_incoming_flat(states) for states in joint_states])


def _read(source: Any) -> TensorTrain | PurifiedTrain:
    import tenpy

    if not isinstance(source, tenpy.MPS):
        raise TypeError(f"Cannot convert TeNPy's {type(source).__name__}. Pass a finite MPS.")
    if source.bc != "finite":
        raise ValueError(
            f"Cannot convert an MPS with bc={source.bc!r}: an infinite MPS or a segment of one "
            'is no function of finitely many sites. Pass one with bc="finite".'
        )
    is_purified = isinstance(source, tenpy.PurificationMPS)
    labels = ["vL", "p", *["q"] * is_purified, "vR"]
    # Each core takes what its right neighbour lacks of their bond's Schmidt values.
    forms = [None] * source.L
    if None not in source.form:
        forms[:-1] = [(None, 1 - left) for left, _ in source.form[1:]]  # type: ignore[misc]
    cores = [
        source.get_B(k, form).transpose(labels).to_ndarray()[:, _positions(source.sites[k])]
        for k, form in enumerate(forms)
    ]
    cores[0] = cores[0] * np.sign(source.norm).item()
    log_scale = math.log(abs(source.norm) or 1)
    return (PurifiedTrain if is_purified else TensorTrain)(cores, log_scale=log_scale)


readers["tenpy"] = _read
