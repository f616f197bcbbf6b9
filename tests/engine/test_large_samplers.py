"""The paths that samplers take only on large circuits."""

import torch

import tn2circ as t2c
from tests.reference import all_rows, assert_fits, naive_values
from tn2circ.engine.sampling import canonical
from tn2circ.layers import Hadamard, Sum
from tn2circ.leaves import Table


def test_forgetting_messages_to_fit_the_budget_keeps_draws_exact():
    circuit = t2c.random_circuit(t2c.trees.balanced(64), units=3, num_states=2, dtype=torch.float64)
    circuit.store.weights.data.normal_()
    model, x = t2c.Squared(circuit), torch.randint(2, (64,))
    observed = torch.rand(64) < 0.5
    observed[[0, 1, 40]] = False
    with t2c.memory_budget(2**23):
        samples = model.sample((), x.expand(5000, -1), observed)
    assert_fits(samples[:, [0, 1, 40]], model.marginal([0, 1, 40], x, observed).detach())


def test_wide_hadamard_layers_sample_in_factored_form(monkeypatch):
    monkeypatch.setattr(canonical, "_MAX_DENSE", 0)

    def node(*children):
        return Sum(torch.randn(7, 7, dtype=torch.complex128), Hadamard(*children))

    a, b, c, d = (
        Table(k, torch.randn(n, 7, dtype=torch.complex128)) for k, n in enumerate([5, 6, 9, 5])
    )
    e = Table(4, torch.randn(2, 7, dtype=torch.complex128))
    layer = Sum(torch.randn(1, 7), Hadamard(node(a, b), node(c, d), e))
    mass = naive_values(layer, all_rows([5, 6, 9, 5, 2])).abs().square().view(5, 6, 9, 5, 2)
    assert_fits(t2c.Squared(t2c.Circuit(layer)).sample(200_000), mass)
