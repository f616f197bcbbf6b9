"""Against quimb, and on states made by other programs, which skip without TN2CIRC_DATA."""

import os
from pathlib import Path

import numpy as np
import pytest

import tn2circ as t2c
from tests.benchmarks import physics as benchmarks
from tests.physics.dense import heisenberg
from tn2circ import physics


def data(name):
    if not (path := Path(os.environ.get("TN2CIRC_DATA", "data")) / name).is_file():
        pytest.skip(f"TN2CIRC_DATA has no {name}")
    return path


def test_a_dmrg_ground_state():
    state = t2c.load(data("heisenberg_32.npz"))
    energy = physics.energy(state, heisenberg(32, anisotropy=0.8))
    assert energy.item() == pytest.approx(-13.090780168446, abs=1e-11)
    assert physics.entanglement_entropy(state, 16).item() == pytest.approx(0.72870085249, abs=1e-10)
    z = physics.correlations(state, "Z") / 4
    assert z[15, 16].item() == pytest.approx(-0.11879558521, abs=1e-10)
    terms = 0.8 * z + (physics.correlations(state, "X") + physics.correlations(state, "Y")) / 4
    assert terms.diagonal(1).sum().item() == pytest.approx(-13.090780168446, abs=1e-11)


def test_measurements_in_random_pauli_bases():
    h5py, path = pytest.importorskip("h5py"), data("qst_circuit.h5")
    with h5py.File(path) as file:
        records = file["data"][:].T.astype(str)  # such as "X+"
    bases, outcomes = records.astype("U1"), np.char.endswith(records, "-")
    log_probs = physics.log_likelihood(t2c.load(path), bases, outcomes)
    assert -log_probs.mean().item() == pytest.approx(2.26553604, abs=1e-8)


def test_a_locally_purified_density_operator():
    pytest.importorskip("h5py")
    state = t2c.load(data("lpdo_4.h5"))
    assert physics.purity(state).item() == pytest.approx(0.19575263953, abs=1e-10)
    corner = physics.reduced_density_matrix(state, range(4))[0, 0]
    assert corner.item() == pytest.approx(0.03361914628, abs=1e-10)


@pytest.mark.parametrize("name", ["energy", "correlations", "local_expectations", "entropies"])
def test_the_benchmarks_agree_with_quimb(name):
    pytest.importorskip("quimb")
    contest = getattr(benchmarks, name)(None, rank=3, sites=7)
    contest.check(contest.ours(), contest.baseline())
