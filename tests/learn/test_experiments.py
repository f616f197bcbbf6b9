"""The examples of learning, at small sizes."""

import numpy as np
import pytest

from tests.learn.small import entropy, rows
from tests.test_examples import numbers, run_example


@pytest.fixture
def run(monkeypatch, capsys):
    def last_numbers(name, *arguments):
        lines = run_example(name, monkeypatch, capsys, *map(str, arguments)).splitlines()
        return [numbers(line) for line in lines]

    return last_numbers


def test_bars_and_stripes_reach_the_optimum(run):
    *_, (loss, optimum), (share,) = run("bars_and_stripes.py")
    assert optimum == 3.4012 and loss < optimum + 0.01 and share > 0.99


def test_purified_trains_beat_the_others_of_their_rank(run, tmp_path):
    np.savez(data := tmp_path / "data.npz", train=(x := rows(300)))
    lines = run("expressive_power.py", data, "--ranks", 2, "--steps", 64, "--starts", 1)
    assert len(lines) == 4 and entropy(x) < lines[3][-1] < lines[0][-1]


def test_tomography_recovers_a_state(run):
    *_, (fidelity,) = run("tomography.py", "--qubits", 2, "--shots", 1500, "--epochs", 50)
    assert fidelity > 0.99


def test_gradient_descent_finds_the_ground_state(run):
    *_, (excess,) = run("ground_state.py", "--spins", 3, "--rank", 2, "--steps", 160)
    assert -1e-9 < excess < 1e-3


def test_density_estimation_scores_unseen_rows(run, tmp_path):
    np.savez(data := tmp_path / "data.npz", train=rows(500), valid=rows(99, 1), test=rows(500, 2))
    *_, (loss,) = run("density_estimation.py", data, "--seconds", 0.7)
    assert entropy(rows(500, 2)) < loss < np.log(48) - 0.3
