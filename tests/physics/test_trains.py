"""A train's own walks, beside the engine's graphs, which serve every state."""

import pytest
import torch

import tn2circ as t2c
from tests.physics.dense import WIDE, assert_slope, density, ghz, partial_trace, random_train
from tests.reference import assert_near
from tn2circ import physics
from tn2circ.engine.plan import Plan
from tn2circ.physics import entanglement, trains

SHAPE, RANKS = [2, 3, 1, 2, 4, 2, 3], [2, 5, 3, 4, 6, 2]


@pytest.mark.parametrize("sites", [[3], [6, 0], [1, 5, 2, 4], [4, 3, 6, 0, 1]], ids=str)
def test_the_walks_need_no_plan_and_agree_with_one(sites, monkeypatch):
    state = t2c.to_circuit(random_train(SHAPE, RANKS))
    a, b = ({k: torch.randn(n, n, dtype=WIDE) for k, n in enumerate(SHAPE)} for _ in range(2))

    def solve():
        values = (
            physics.reduced_density_matrix(state, sites),
            physics.local_expectations(state, a, sites=sites),
            physics.correlations(state, a, b, sites=sites, connected=True),
        )
        loss = sum(value.sin().real.sum() for value in values)
        return *values, *torch.autograd.grad(loss, state.store.weights)

    with monkeypatch.context() as patch:
        patch.delattr(Plan, "__init__")
        patch.setattr(trains, "_CACHED_ENTRIES", 40)
        walked = solve()
    monkeypatch.setattr(trains, "_RANGE", 0)
    for actual, expected in zip(walked, solve(), strict=True):
        assert_near(actual, expected)


def test_a_branch_that_is_small_at_both_ends_still_counts():
    # It falls to 1e-800 of the other, from either end, but in all they are equal.
    cores = ghz(80).cores
    for site, core in enumerate(cores):
        core[:, 1] *= 1e40 if 20 <= site < 60 else 1e-40
    assert_near(physics.reduced_density_matrix(t2c.MPS(cores), [40]), torch.eye(2) / 2)


@pytest.mark.parametrize("sites", [[1, 0], [4, 6, 5]], ids=str)
def test_the_purity_of_one_side_of_a_cut_needs_no_four_copies(sites, monkeypatch):
    monkeypatch.setattr(entanglement, "_MAX_DENSE_PURITY", 1)
    monkeypatch.delattr(entanglement, "_squared")
    state = t2c.to_circuit(train := random_train(SHAPE, RANKS))
    matrix = partial_trace(density(train.dense().reshape(-1, 1)), dict(enumerate(SHAPE)), sites)
    assert_near(physics.purity(state, sites), (matrix @ matrix).trace().real)
    assert_slope(lambda: physics.purity(state, sites), *state.parameters())


def test_a_zero_or_broken_train_is_refused():
    zero, broken = ghz(3, factor=0.0), t2c.to_circuit(ghz(3))
    broken.store.weights.data[3] = torch.nan
    for state, message in [(zero, "0 everywhere"), (broken, "holds nan")]:
        with pytest.raises(ValueError, match=message):
            physics.local_expectations(state, "Z")
        with pytest.raises(ValueError, match=message):
            physics.entanglement_entropy(state)


def test_stacks_are_kept_only_for_a_gradient():
    state = t2c.Squared(random_train([2] * 40, 8, torch.float64))
    with t2c.memory_limit(2**18):
        table = physics.correlations(state, "Z")
        with pytest.raises(t2c.TooLargeError, match="fewer sites"):
            table.sum().backward()


def test_second_derivatives_are_right_or_refused():
    state = t2c.to_circuit(random_train([2] * 4, 2, torch.float64))
    weights = state.store.weights

    def gradient(function, *arguments):
        return torch.autograd.grad(function(state, *arguments).sum(), weights, create_graph=True)[0]

    assert_slope(lambda: gradient(physics.correlations, "Z"), weights)
    first = gradient(physics.entanglement_entropy, 2)
    assert_near(first, *torch.autograd.grad(physics.entanglement_entropy(state, 2), weights))
    with pytest.raises(RuntimeError, match="first derivatives only"):
        torch.autograd.grad((first + weights).sum(), weights)
