"""The examples run at a small size, and the manual's code runs as printed."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

from tests.benchmarks import jobs

ROOT = Path(__file__).parent.parent
PAGES = [
    page
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    if "```python" in page.read_text("utf-8")
]


def run_example(name, monkeypatch, capsys, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *arguments])
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    return capsys.readouterr().out


def numbers(text):
    return [float(number) for number in re.findall(r"-?\d+(?:\.\d+)?(?:e[-+]\d+)?", text)]


def test_the_quickstart_agrees_with_tensornetwork(monkeypatch, capsys):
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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manual_runs(page):
    namespace = {}
    for block in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        exec(block, namespace)
    assert "t2c" in namespace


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
