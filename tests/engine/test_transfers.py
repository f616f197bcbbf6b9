"""Chains without rows are regrouped as pairwise products, which changes no result."""

import math

import pytest
import torch

import tn2circ as t2c
from tests import cases
from tests.reference import all_rows, assert_near
from tn2circ.engine.plan import Plan
from tn2circ.graph import transfers


def total(c):
    return t2c.integrate(t2c.multiply(c, t2c.conjugate(c)))


@pytest.mark.parametrize("name", ["train", "ring", "tree", "shared_layers"])
def test_any_circuit_keeps_its_sum_and_gradient(name, monkeypatch):
    monkeypatch.setattr(transfers, "_MIN_LINKS", 1)
    monkeypatch.setattr(transfers, "_MIN_ALIKE", 0)
    monkeypatch.setattr(transfers, "_MAX_WIDTH", 100)
    circuit, dense = cases.build(name, torch.complex128)
    assert_near(actual := total(circuit)().real, dense.abs().square().sum())
    expected = circuit(all_rows(cases.SHAPE)).abs().square().sum()
    assert_near(*(torch.autograd.grad(v, circuit.store.weights)[0] for v in (actual, expected)))


def test_units_that_drift_apart_meet_again_in_few_steps():
    halves = [torch.tensor(sizes).diag()[:, None] for sizes in ([1, 2.0**-8], [2.0**-16, 1])]
    cores = [torch.ones(1, 1, 2), *[halves[0]] * 200, *[halves[1]] * 100, torch.ones(2, 1, 1)]
    z = total(t2c.to_circuit(t2c.TensorTrain(cores)).double())
    assert_near(z.slog()[1], (2 - 3200) * math.log(2))
    assert len(Plan(z.expression.graph, z.snapshot()).steps) < 60
