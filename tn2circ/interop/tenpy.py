"""TeNPy: finite matrix product states, in any form, with or without charges, pure or purified.

Also finite MPOs, for `physics.energy`.
"""

import itertools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from tn2circ.convert.sources import Source, mpo_readers, readers
from tn2circ.errors import require
from tn2circ.interop.exports import as_train
from tn2circ.linalg.truncation import svd
from tn2circ.networks import PurifiedTrain, TensorTrain
from tn2circ.scaled.floats import double

_NOISE, _LEAK = 4, 1000  # in epsilons: a Schmidt value that is rounding; all such at one bond
_LABELS = ["vL", "p", "vR"]

Arrays = list[np.ndarray]


def to_tenpy(network: Source, sites: Any = None) -> Any:
    """Return a finite `MPS` in canonical form, with the same amplitudes; `norm` holds the norm.

    Args:
        sites: one TeNPy `Site` for each variable, or one for all; by default they have no
            charges. If they conserve a charge, the state must have a definite one.
    """
    tenpy, train = require("tenpy", "physics-tenpy"), as_train(network)
    if sites is None:
        plain = {k: tenpy.Site(tenpy.LegCharge.from_trivial(k)) for k in set(train.shape)}
        sites = [plain[count] for count in train.shape]
    sites = list(sites) if isinstance(sites, Iterable) else [sites] * len(train.shape)
    if not all(isinstance(site, tenpy.Site) for site in sites):
        raise TypeError("sites must be TeNPy Site objects, such as model.lat.mps_sites().")
    if (dims := tuple(site.dim for site in sites)) != train.shape:
        raise ValueError(
            f"The sites have {dims} states, but the network has {train.shape}. "
            "Give one site for each variable, with as many states."
        )
    # Schmidt values need an orthonormal basis on their left, and TeNPy works in double precision.
    cores = [core.to(double(train.dtype)) for core in train.cores]
    canonical = TensorTrain(cores, log_scale=train.log_scale).canonicalize(-1)
    arrays = [core.numpy(force=True) for core in canonical.cores]
    size = np.linalg.norm(arrays[-1])
    log_norm = math.log(size) + canonical.log_scale if size else -math.inf
    if not math.log(np.finfo(float).tiny) < log_norm < math.log(np.finfo(float).max):
        raise ValueError(
            f"This state has the norm exp({log_norm:.6g}), which TeNPy cannot hold. "
            "Rescale it through its `log_scale`, unless it is zero."
        )
    arrays[-1] = arrays[-1] / size
    stored = [a[:, np.argsort(_positions(s))] for a, s in zip(arrays, sites, strict=True)]
    blocks, values, charges = _sort_into_sectors(stored, sites, torch.finfo(train.dtype).eps)
    info, npc = sites[0].leg.chinfo, tenpy.linalg.np_conserved
    from_left = (info.make_valid(own - charges[0]) for own in charges)
    bonds = [npc.LegCharge.from_qflat(info, own).bunch()[1] for own in from_left]
    tensors = [
        npc.Array.from_ndarray(
            block, [left, site.leg, right.conj()], qtotal=info.make_valid(), labels=_LABELS
        )
        for block, site, left, right in zip(blocks, sites, bonds, bonds[1:], strict=False)
    ]
    state = tenpy.MPS(sites, tensors, values, form="B", unit_cell_width=len(sites))
    if train.dtype != canonical.dtype and len(sites) > 1:  # its rounding in other sectors is gone
        state.canonical_form()
    state.norm = math.exp(log_norm)
    return state


def _sort_into_sectors(cores: Arrays, sites: list[Any], eps: float) -> tuple[Arrays, ...]:
    """Return a left-canonical state's right isometries, and each bond's Schmidt values and charges.

    Each unit of a bond gets one charge, counted from the right end.
    """
    info, carry = sites[0].leg.chinfo, np.ones((1, 1))
    blocks, spectra, charges = [], [np.ones(1)], [np.zeros((1, info.qnumber), int)]
    for number, (core, site) in reversed(list(enumerate(zip(cores, sites, strict=True)))):
        matrix = (core @ carry).reshape(len(core), -1)
        joint = charges[-1] - (site.leg.to_qflat() * site.leg.qconj)[:, None]
        joint = info.make_valid(joint.reshape(matrix.shape[1], info.qnumber))
        parts = []
        for charge in sorted(set(map(tuple, joint.tolist()))):
            columns = (joint == charge).all(1)
            u, s = (part.numpy() for part in svd(torch.from_numpy(matrix[:, columns].T)))
            rows = np.zeros((len(s), len(columns)), matrix.dtype)
            rows[:, columns] = u.T
            parts.append((rows, s, np.tile(np.array(charge, int), (len(s), 1))))
        basis, values, own = map(np.concatenate, zip(*parts, strict=True))
        # With a definite charge, the sectors' ranks add up to no more than the bond's.
        kept = np.sort(np.argsort(-values)[: len(core)])
        if (leak := np.linalg.norm(np.delete(values, kept))) > _LEAK * eps:
            raise ValueError(
                f"The sites conserve {', '.join(info.names)}, but this state has no definite "
                f"charge: {leak:.2g} of its norm lies in other sectors at site {number}. "
                "Use sites with `conserve=None`."
            )
        kept = kept[values[kept] > _NOISE * np.finfo(float).eps]
        blocks.append(basis[kept].reshape(len(kept), site.dim, -1))
        spectra.append(values[kept] / np.linalg.norm(values[kept]))
        charges.append(own[kept])
        carry = matrix @ basis[kept].conj().T
    blocks[-1] = blocks[-1] * (carry / abs(carry))  # the phase
    return blocks[::-1], spectra[::-1], charges[::-1]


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

    _check_kind(source, tenpy.MPS)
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


def _read_mpo(source: Any) -> Arrays:
    import tenpy

    _check_kind(source, tenpy.MPO)
    cores = []
    for k, positions in enumerate(map(_positions, source.sites)):
        core = source.get_W(k).transpose(["wL", "p", "p*", "wR"]).to_ndarray()
        cores.append(core[:, positions][:, :, positions])
    if (start := source.get_IdL(0)) is not None:
        cores[0] = cores[0][[start]]
    if (end := source.get_IdR(source.L - 1)) is not None:
        cores[-1] = cores[-1][..., [end]]
    if source.explicit_plus_hc:  # it stands for itself plus its adjoint
        pairs = (np.stack([core, core.conj().swapaxes(1, 2)]) for core in cores)
        blocks = (np.einsum("ab,aloir->aloibr", np.eye(2), pair) for pair in pairs)
        cores = [block.reshape(2 * block.shape[1], *block.shape[2:4], -1) for block in blocks]
        cores[0] = cores[0].sum(0, keepdims=True)
        cores[-1] = cores[-1].sum(3, keepdims=True)
    return cores


def _check_kind(source: Any, kind: type) -> None:
    name = kind.__name__
    if not isinstance(source, kind):
        raise TypeError(f"Cannot convert TeNPy's {type(source).__name__}. Pass a finite {name}.")
    if (boundary := source.bc) != "finite":  # type: ignore[attr-defined]
        raise ValueError(
            f"Cannot convert an {name} with bc={boundary!r}: an infinite {name} or a segment of "
            'one is no function of finitely many sites. Pass one with bc="finite".'
        )


readers["tenpy"], mpo_readers["tenpy"] = _read, _read_mpo
