"""Each family against SciPy's or numpy's own functions, and fine quadrature of those."""

import math

import numpy as np
import pytest
import torch
from scipy import stats

import tn2circ as t2c
from tests.reference import assert_fits, assert_near, naive_values
from tn2circ.layers import Hadamard, Kronecker, Sum
from tn2circ.leaves import Binomial, Fourier, Gaussian, Polynomial, Spline

NAN = math.nan
FAMILIES = {
    "spline": lambda k, values, domain: Spline(k, values, domain),
    "steps": lambda k, values, domain: Spline(k, values, domain, degree=0),
    "fourier": lambda k, values, domain: Fourier(k, values, domain),
    "waves": lambda k, values, domain: Fourier(k, values, domain, period=0.9, constant=False),
    "polynomial": lambda k, values, domain: Polynomial(k, values, domain),
}
DOMAINS = (-1, 2), (0.5, 2)


def quadrature(low=-1.0, high=2.0):
    """Return a Gauss rule whose pieces end at every knot and bound of these tests."""
    edges = np.arange(round(low * 4), round(high * 4)) / 4
    nodes, weights = np.polynomial.legendre.leggauss(20)
    points = edges[:, None] + (nodes + 1) / 8
    return torch.from_numpy(points.ravel()), torch.from_numpy(np.tile(weights / 8, len(edges)))


def grid(row, low=(-1, -1), high=(2, 2)):
    one = torch.ones(1).double()
    rules = [
        quadrature(*ends) if v.isnan() else (v * one, one)
        for v, *ends in zip(row, low, high, strict=True)
    ]
    points, weights = (torch.cartesian_prod(*part) for part in zip(*rules, strict=True))
    return points, weights.prod(1)


@pytest.fixture(params=[*FAMILIES, "monotone", "product"])
def case(request):
    name = request.param
    dtype = torch.float64 if name == "monotone" else torch.complex128

    def draw(*shape):
        values = torch.randn(*shape, dtype=dtype)
        return values.abs() if name == "monotone" else values

    def layer(family, domains=DOMAINS):
        leaves = family(0, draw(6, 2), domains[0]), family(1, 6, domains[1])
        return Sum(draw(1, 12), Kronecker(*leaves))

    a = layer(FAMILIES.get(name, Spline))
    if name == "monotone":
        return t2c.Monotone(t2c.Circuit(a)), lambda x: naive_values(a, x)[:, 0]
    model = t2c.Squared(t2c.Circuit(a))
    if name == "product":  # of other families, on other domains
        b = layer(Fourier, [(-0.5, 3), (0, 1.75)])
        model = model.constrain(t2c.square(t2c.Circuit(b)))
        return model, lambda x: (naive_values(a, x) * naive_values(b, x))[:, 0].abs().square()
    return model, lambda x: naive_values(a, x)[:, 0].abs().square()


ROWS = torch.tensor([[NAN, NAN], [0.3, NAN], [NAN, 1.1], [2, 0.5]]).double()


@pytest.mark.parametrize("route", ["plan", "per-unit"], indirect=True)
def test_densities_moments_and_boxes(case, route):
    model, mass = case
    x, weights = grid(ROWS[0])
    z = mass(x) @ weights
    assert_near(model.log_partition().exp(), z)
    densities, (means, variances) = model.log_prob(ROWS).exp(), model.moments(ROWS)
    for k, row in enumerate(ROWS):
        x, weights = grid(row)
        cells = mass(x) * weights
        assert_near(densities[k], cells.sum() / z)
        assert_near(means[k], cells @ x / cells.sum())
        assert_near(1 + variances[k], 1 + cells @ (x - means[k]).square() / cells.sum())
    x, weights = grid(ROWS[0], (0.25, -1), (1.5, 1.25))
    assert_near(model.log_box_prob([0.25, -math.inf], [1.5, 1.25]).exp(), mass(x) @ weights / z)
    assert (model.log_prob([[-1.001, 1], [0, 2.001], [7e300, NAN]]) == -math.inf).all()


def test_gradients(case):
    model, _ = case
    names, values = zip(*model.named_parameters(), strict=True)
    x = torch.tensor([[0.3, NAN], [0.1, 1.1], [9, 1]]).double().requires_grad_()

    def log_prob(x, *parameters):
        return torch.func.functional_call(model, dict(zip(names, parameters, strict=True)), x)[:2]

    assert torch.autograd.gradcheck(log_prob, (x, *values), fast_mode=True)
    high = torch.tensor([0.6, 1.3]).double().requires_grad_()
    assert torch.autograd.gradcheck(lambda high: model.log_box_prob(-5, high), high)


def test_samples_fall_in_boxes_as_often_as_they_should(case):
    model, _ = case
    edges = torch.linspace(-1.01, 2.01, 12).double()
    low, high = (torch.cartesian_prod(ends, ends) for ends in (edges[:-1], edges[1:]))
    for row, draws in zip(ROWS[:2], model.sample(10_000, ROWS[:2]).unbind(1), strict=True):
        cells = torch.bucketize(draws.contiguous(), edges[1:-1])
        assert_fits(cells, model.log_box_prob(low, high, row).exp().detach().view(11, 11))


def test_the_usual_feature_map():
    leaf, x = Fourier(0, 2, (1, 3), period=8, constant=False), torch.linspace(1, 3, 9).double()
    angles = math.pi / 2 * (x - 1) / 2
    assert_near(t2c.Circuit(leaf)(x[:, None]), torch.stack([angles.cos(), angles.sin()], 1))
    assert t2c.Circuit(leaf).is_monotone and not t2c.Circuit(Fourier(0, 2)).is_monotone


def test_many_waves_are_orthogonal_to_rounding():
    basis = t2c.Circuit(Fourier(0, 101, (0, 2)))
    gram = t2c.integrate(t2c.multiply(basis, basis))().view(101, 101)
    assert (gram - torch.tensor([2.0] + [1] * 100).diag()).abs().max() < 1e-13


def test_an_end_of_the_domain_survives_single_precision():
    model = t2c.Squared(t2c.Circuit(Polynomial(0, torch.ones(1, 1), (1000.1, 1000.2))))
    ends = torch.tensor([[1000.1], [1000.2]])
    assert model.log_prob(torch.cat([ends, model.sample(20_000)])).isfinite().all()
    assert model.log_prob(ends.nextafter(torch.tensor([[0], [math.inf]]))).isinf().all()


def test_variables_with_their_own_domains_share_their_steps():
    domains = [(k, 2 * k + 1) for k in range(64)]
    tree = t2c.trees.balanced(64)
    model = t2c.Squared(t2c.random_circuit(tree, units=2, leaf="spline", domain=domains))
    assert sum(calls for _, calls, _ in model.plan(10).contractions) < 20
    (low, high), x = torch.tensor(domains).T, model.sample(50)
    assert ((low <= x) & (x <= high)).all() and model.log_prob(x).isfinite().all()


def test_a_mixture_of_bounded_and_gaussian_leaves_is_sampled_exactly():
    layer = Sum([[2, 1]], Spline(0, 1, (3, 5)), Gaussian(0, [0], [1]))
    unit = t2c.square(t2c.Circuit(t2c.leaves.Table(1, [[1], [-1]])))
    for model in (
        t2c.Monotone(t2c.Circuit(layer)),
        t2c.Monotone(t2c.Circuit(layer)).constrain(unit),
    ):
        x = model.sample(10_000)[:, 0]
        cdf = lambda x: 0.8 * stats.uniform.cdf(x, 3, 2) + 0.2 * stats.norm.cdf(x)  # noqa: E731
        assert stats.kstest(x, cdf).pvalue > 1e-3
    with pytest.raises(t2c.IntractableError, match="Variable 0 has Spline and Gaussian"):
        t2c.Squared(t2c.Circuit(layer)).log_partition()


def test_many_splines_are_sampled_piece_by_piece():
    model = t2c.Squared(t2c.Circuit(Spline(0, torch.linspace(0, 1, 600).double()[:, None])))
    with t2c.memory_limit(2**28):
        x = model.sample(200)
    assert stats.kstest(x[:, 0], lambda x: x**3).pvalue > 1e-3


def test_a_binomial_is_exact_far_out_in_its_tail():
    leaves = [Binomial(k, 256, torch.tensor([0.001, 0.5])) for k in range(2)]
    model = t2c.Monotone(t2c.Circuit(Sum(torch.tensor([[1.0, 0]]), Hadamard(*leaves))))
    expected = stats.binom.logpmf([255, 3], 255, 0.001).sum()
    assert model.log_prob([255, 3]).item() == pytest.approx(expected, rel=1e-6)
    assert [layer.kind for layer in model.circuit.layers][:2] == ["Binomial"] * 2


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Spline(0, 3, degree=3), "needs at least 4"),
        (lambda: Spline(0, 4, (1, 1)), "low < high"),
        (lambda: Polynomial(0, 4, (0, math.inf)), "finite"),
        (lambda: Polynomial(0, [1, 2]), "basis function, unit"),
        (lambda: t2c.integrate(t2c.Circuit(Polynomial(0, 10**5)))(), "lower degree"),
        (lambda: Fourier(0, 3, period=0), "positive"),
        (lambda: Binomial(0, 3, [0.5, 1]), "chance 1"),
        (lambda: t2c.Monotone(t2c.Circuit(Polynomial(0, [[1], [1]]))), "change sign"),
    ],
)
def test_bad_arguments_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()
