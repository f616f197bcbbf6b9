"""The examples, and the benchmark's jobs, run at a small size."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

from tests.benchmarks import jobs, trees

pytestmark = pytest.mark.filterwarnings("error:__array__")

ROOT = Path(__file__).parent.parent


def run_example(name, monkeypatch, capsys, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *arguments])
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    return capsys.readouterr().out


def numbers(text):
    return [float(number) for number in re.findall(r"-?\d+(?:\.\d+)?(?:e[-+]\d+)?", text)]


def test_the_quickstart_agrees_with_tensornetwork(monkeypatch, capsys):
    pytest.importorskip("tensornetwork")
    output = run_example("quickstart.py", monkeypatch, capsys, "--spins", "8", "--rank", "16")
    energy, _, log_z, *_, correlation, change = output.splitlines()
    assert numbers(energy)[-1] == pytest.approx(-3.374933, abs=1e-6)
    assert abs(numbers(log_z)[-1]) < 1e-12
    sampled, error, exact = numbers(correlation)[-3:]
    assert abs(sampled - exact) < 4 * error
    assert numbers(change) == [0]


def test_the_round_trips_are_exact(monkeypatch, capsys):
    lines = run_example("round_trips.py", monkeypatch, capsys, "--rank", "2").splitlines()
    errors = [numbers(line)[-1] for line in lines if "error" in line]
    assert len(errors) == 5 and max(errors) < 1e-13


def test_subtracting_makes_the_hole_of_a_ring(monkeypatch, capsys, tmp_path):
    pytest.importorskip("matplotlib")
    figure = tmp_path / "ring.png"
    output = run_example("ring.py", monkeypatch, capsys, "--steps", "80", "--figure", str(figure))
    two, _, added, subtracted, splines = (numbers(line)[-1] for line in output.splitlines())
    assert min(subtracted, splines) > max(two, added) + 0.05 and figure.stat().st_size


def test_disjointness_has_its_matrix_and_its_count(monkeypatch, capsys, tmp_path):
    pytest.importorskip("matplotlib")
    options = "--vertices", "9", "--figure", str(tmp_path / "graph.png")
    *rows, _, log_z, _, zeros = run_example(
        "disjointness.py", monkeypatch, capsys, *options
    ).splitlines()
    masks = [0, 4, 2, 1, 6, 5, 3, 7]
    assert list(map(numbers, rows)) == [
        [(1 - (a & b).bit_count()) ** 2 for b in masks] for a in masks
    ]
    assert numbers(log_z)[0] == pytest.approx(numbers(log_z)[1], abs=1e-9)
    assert numbers(zeros) == [0]


def test_both_estimators_are_near_the_exact_value(monkeypatch, capsys, tmp_path):
    pytest.importorskip("matplotlib")
    options = "--dimensions", "3", "--repeats", "1", "--figure", str(tmp_path / "errors.png")
    lines = run_example("estimators.py", monkeypatch, capsys, *options).splitlines()[1:]
    assert len(lines) == 6
    for *_, value, error, standard_error, _ in map(numbers, lines):
        assert error < standard_error + 1.5 < value


@pytest.mark.parametrize(
    ("prepare", "sizes"),
    [
        (jobs.log_prob, {"sites": 9, "dtype": torch.complex128}),
        (jobs.log_prob_after_update, {}),
        (jobs.drifting_log_prob, {}),
        (jobs.gradient, {"sites": 9}),
        (jobs.samples, {"sites": 9}),
    ],
)
def test_the_benchmark_compares_like_with_like(prepare, sizes):
    contest = prepare(None, rank=4, count=50, **sizes)
    contest.check(contest.ours(), contest.baseline())


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_a_quad_tree_has_the_loss_and_gradient_that_cirkit_finds(dtype):
    pytest.importorskip("cirkit")
    contest = trees.gradient(None, units=3, dtype=dtype, count=5, side=3)
    contest.check(contest.ours(), contest.baseline())
