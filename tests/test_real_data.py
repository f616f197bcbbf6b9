"""States made by other programs. Set TN2CIRC_DATA to their folder, or these tests skip."""

import os
from pathlib import Path

import numpy as np
import pytest

import tn2circ as t2c

PATH = Path(os.environ.get("TN2CIRC_DATA", "data")) / "heisenberg_32.npz"


@pytest.mark.skipif(not PATH.is_file(), reason="TN2CIRC_DATA has no heisenberg_32.npz")
def test_a_dmrg_ground_state_has_its_known_values(route):
    arrays = np.load(PATH)
    model = t2c.Squared(t2c.TensorTrain([arrays[name] for name in sorted(arrays)]))
    assert model.log_partition().item() == pytest.approx(0, abs=1e-10)
    assert model.log_prob([0, 1] * 16).item() == pytest.approx(-7.45422085028, abs=1e-10)
    spins = model.sample(20_000) - 0.5
    assert (spins[:, 15] * spins[:, 16]).mean().item() == pytest.approx(-0.1187956, abs=0.006)
