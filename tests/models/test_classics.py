import pytest
import torch
from scipy import stats

import tn2circ as t2c
from tests.reference import all_rows, assert_fits, assert_near
from tn2circ.engine.chain import chain_sites
from tn2circ.leaves import Gaussian


def stochastic(*shape):
    return torch.rand(*shape, dtype=torch.float64).softmax(-1)


def forward(initial, transitions, likelihoods):
    belief = initial * likelihoods[:, 0]
    for step in likelihoods[:, 1:].unbind(1):
        belief = belief @ transitions * step
    return belief.sum(1)


@pytest.mark.parametrize("length", [1, 2, 5])
def test_an_hmm_agrees_with_the_forward_algorithm(length, route):
    initial, transitions, emissions = stochastic(4), stochastic(4, 4), stochastic(4, 3)
    model, x = t2c.hmm(initial, transitions, emissions, length), all_rows([3] * length)
    expected = forward(initial, transitions, emissions.T[x])
    assert_near(model.log_prob(x).exp(), expected)
    assert_near(model.log_partition().exp(), 1.0)
    assert_fits(model.sample(20_000), expected.view([3] * length))
    assert model.circuit.tree == t2c.trees.chain(length)
    assert chain_sites(model.circuit.expression)
    assert sum(p.numel() for p in model.parameters()) == 4 + 16 * (length > 1) + 12 + 4


def test_an_hmm_emits_any_leaf():
    initial, transitions = stochastic(2), stochastic(2, 2)
    mean, std = torch.tensor([[-1, 2], [0.5, 3]]).double()
    model = t2c.hmm(initial, transitions, lambda k: Gaussian(k, mean, std), 4)
    x = torch.randn(6, 4).double()
    likelihoods = torch.from_numpy(stats.norm.pdf(x[..., None], mean, std))
    assert_near(model.log_prob(x).exp(), forward(initial, transitions, likelihoods))
    from_lists = t2c.hmm(initial, transitions, lambda k: Gaussian(k, [0, 1], 1.0), 4)
    assert [m.circuit.store.leaf_parameters.numel() for m in (model, from_lists)] == [4, 3]


def test_a_random_hmm_is_locally_normalised():
    model = t2c.random_hmm(7, units=3, num_states=5, dtype=torch.float64)
    assert_near(model.log_partition().exp(), 1.0)


def test_gaussian_mixtures_have_their_textbook_densities():
    means, stds, x = torch.randn(3, 2).double(), stochastic(3, 2), torch.randn(5, 2).double()
    densities = torch.from_numpy(stats.norm.pdf(x[:, None], means, stds).prod(2))
    weights = torch.tensor([1.0, 2, 5]).double()
    assert_near(
        t2c.gaussian_mixture(weights, means, stds).log_prob(x).exp(), densities @ weights / 8
    )
    signed = torch.randn(2, 3).double()
    squared = t2c.gaussian_mixture(signed, means, stds, squared=True)
    assert_near(squared.mass(x), (densities @ signed.T).square().sum(1))
    assert t2c.gaussian_mixture(weights.float(), means.float(), 0.5).circuit.dtype == torch.float32


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: t2c.hmm([1, 1], [[1, 1]], [[1], [1]], 3), r"shape \(1, 2\)"),
        (lambda: t2c.hmm([1, 1], torch.eye(2), torch.ones(3, 2), 3), "emissions are for 3"),
        (lambda: t2c.hmm([1, -1], torch.eye(2), torch.eye(2), 3), "non-negative"),
        (lambda: t2c.gaussian_mixture([1, -1], [[0], [1]], 1), "non-negative"),
        (lambda: t2c.gaussian_mixture([1], [[0], [1]], 1), "weights has shape"),
        (lambda: t2c.gaussian_mixture([1, 1], [[0], [1]], [1, 2]), r"stds \(2,\)"),
    ],
)
def test_bad_arguments_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize(("shift", "spread"), [(0, 1), (1e5, 1), (0, 500), (0, 1e7)])
def test_a_mixture_in_single_precision_is_right_wherever_its_means_lie(shift, spread):
    means, stds = shift + spread * torch.randn(5, 7), torch.rand(5, 7) + 0.5
    model = t2c.gaussian_mixture(torch.ones(5), means, stds)
    x, results = means + torch.randn(5, 7), []
    for dtype in (torch.float32, torch.float64):
        points = x.to(dtype, copy=True).requires_grad_()
        log_probs = model.to(dtype).log_prob(points)
        inputs = [points, model.circuit.store.leaf_parameters]
        results.append([log_probs.detach(), *torch.autograd.grad(log_probs.sum(), inputs)])
    for single, double in zip(*results, strict=True):
        assert_near(single, double, torch.float32)
