import math

import pytest
import torch

import tn2circ as t2c
from tests.reference import all_rows, assert_near, naive_train, naive_values, random_cores
from tests.trains import ghz, ones
from tn2circ.layers import Hadamard, Sum
from tn2circ.leaves import Gaussian, Table


def markov_chain(n, dtype):
    cores = [torch.randn(3 if site else 1, 3, 1, dtype=dtype) * torch.eye(3) for site in range(n)]
    return [*cores[:-1], cores[-1].sum(2, keepdim=True)]


@pytest.mark.parametrize("kind", [t2c.Squared, t2c.Monotone])
def test_a_deterministic_circuit_needs_no_search(kind):
    cores = markov_chain(7, torch.complex128)
    cores = cores if kind is t2c.Squared else [core.abs() for core in cores]
    mass = naive_train(cores).abs().flatten() ** (1 + (kind is t2c.Squared))
    rows = all_rows([3] * 7)
    x, observed, weights = rows[::100], torch.rand(22, 7) < 0.3, torch.rand(22, 7, 3).double()
    scores = (
        mass
        * weights[:, torch.arange(7), rows].prod(2)
        * ((rows == x[:, None]) | ~observed[:, None]).all(2)
    )
    modes = kind(t2c.TensorTrain(cores)).mode(x, observed, weights=weights, max_work=1)
    assert torch.equal(modes, rows[scores.argmax(1)])


def test_the_mode_of_a_long_markov_chain_is_viterbi_s():
    cores = markov_chain(500, torch.float64)
    best = torch.zeros(1, dtype=torch.float64)
    for core in cores:
        best = (best[:, None, None] + core.abs().log()).amax((0, 1))
    model = t2c.Squared(t2c.TensorTrain(cores))
    assert_near(model.circuit.slog(model.mode())[1], best[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128])
@pytest.mark.parametrize("k", [1, 20])
def test_the_search_finds_what_a_greedy_one_misses(k, dtype):
    cores = random_cores([2] * 14, 6, dtype)
    mass = naive_train(cores).abs().square().flatten()
    rows, log_probs = t2c.Squared(t2c.TensorTrain(cores)).most_probable(k)
    values, indices = (mass / mass.sum()).topk(k)
    assert torch.equal(rows, all_rows([2] * 14)[indices])
    assert_near(log_probs.exp(), values, dtype)


def test_impossible_completions_come_last():
    rows, log_probs = t2c.Squared(ghz(3)).most_probable(8)
    assert len(rows.unique(dim=0)) == 8
    assert log_probs.tolist() == pytest.approx([-math.log(2)] * 2 + [-math.inf] * 6)


def test_a_flat_distribution_raises_rather_than_guesses():
    with pytest.raises(t2c.IntractableError, match=r"100,000 steps.*max_work"):
        t2c.Squared(ones(30, 2)).most_probable(2, max_work=100_000)


def test_a_search_too_long_is_refused_at_once():
    with pytest.raises(t2c.IntractableError, match="too long, with 2,000 variables"):
        t2c.Squared(ones(2000, 2)).most_probable(2)


def test_continuous_variables_must_be_observed():
    product = Hadamard(Table(0, torch.rand(5, 2)), Gaussian(1, [-1, 2], [1, 1]))
    layer, x = Sum([[1, -2]], product), torch.tensor([[math.nan, -0.5], [math.nan, 1.5]])
    model = t2c.Squared(t2c.Circuit(layer))
    for row, mode in zip(x, model.mode(x), strict=True):
        options = torch.stack([torch.arange(5.0), row[1].expand(5)], dim=1)
        assert mode.tolist() == options[naive_values(layer, options).abs().argmax()].tolist()
    with pytest.raises(ValueError, match="variable 1 is continuous"):
        model.mode()


def test_the_mode_is_searched_if_the_test_of_determinism_is_too_large():
    cp = t2c.CP([torch.randn(2, 40).double() for _ in range(3)])
    model = t2c.Monotone(t2c.square(t2c.to_circuit(cp)))
    with t2c.memory_limit(2**23):
        assert cp.dense()[tuple(model.mode())].abs() == cp.dense().abs().max()
