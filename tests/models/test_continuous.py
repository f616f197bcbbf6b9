"""Queries on continuous variables, against quadrature on a grid."""

import math

import pytest
import torch
from scipy import special, stats

import tn2circ as t2c
from tests.reference import assert_fits, assert_near, naive_values
from tn2circ.layers import Hadamard, Kronecker, Sum
from tn2circ.leaves import Gaussian, Table

NAN, STEP = math.nan, 0.1
LINE = torch.arange(-120, 121, dtype=torch.float64) * STEP


def gaussian(variable, units):
    return Gaussian(variable, torch.randn(units).double(), torch.rand(units).double() / 2 + 0.6)


@pytest.fixture(params=["monotone", "real", "complex", "product"])
def case(request):
    """Return a model over (continuous, 3 states, continuous), and its mass at any rows."""
    dtype = torch.complex128 if request.param == "complex" else torch.float64
    is_monotone = request.param == "monotone"

    def mix(units, *inputs):
        weight = torch.randn(units, sum(layer.num_units for layer in inputs), dtype=dtype)
        return Sum(weight.abs() if is_monotone else weight, *inputs)

    def tree(outputs):
        pair = Hadamard(gaussian(0, 2), Table(1, torch.rand(3, 2).double()))
        return mix(outputs, Kronecker(mix(2, pair), mix(3, gaussian(2, 2), gaussian(2, 1))))

    a, b = tree(1 if is_monotone else 2), tree(1)
    if is_monotone:
        return t2c.Monotone(t2c.Circuit(a)), lambda x: naive_values(a, x)[:, 0]
    if request.param == "product":
        model = t2c.Squared(t2c.multiply(t2c.Circuit(a), t2c.Circuit(b)))
        return model, lambda x: (naive_values(a, x) * naive_values(b, x)).square().sum(1)
    return t2c.Squared(t2c.Circuit(a)), lambda x: naive_values(a, x).abs().square().sum(1)


ROWS = torch.tensor([[NAN, NAN, NAN], [0.3, NAN, NAN], [NAN, 2, -0.5], [0.1, 0, NAN]]).double()


def completions(row, mass):
    """Return a grid of completions, and the mass that each stands for."""
    grids = LINE, torch.arange(3.0).double(), LINE
    x = torch.cartesian_prod(
        *(g if v.isnan() else v[None] for v, g in zip(row, grids, strict=True))
    )
    return x, mass(x) * STEP ** int(row[::2].isnan().sum())


def test_densities_tables_and_moments(case, route):
    model, mass = case
    z = completions(ROWS[0], mass)[1].sum()
    densities = model.log_prob(ROWS).exp()
    tables = model.marginals(ROWS)
    (means, variances) = model.moments(ROWS)
    for k, row in enumerate(ROWS):
        x, cells = completions(row, mass)
        assert_near(densities[k], cells.sum() / z)
        cells = cells / cells.sum()
        table = torch.zeros(3).double().index_add(0, x[:, 1].long(), cells)
        assert_near(tables[k], torch.stack([0 * table, table, 0 * table]))
        assert_near(model.marginal([1], row), table)
        assert_near(means[k], cells @ x)
        assert_near(variances[k], cells @ (x - cells @ x).square())


def test_boxes(case, route):
    model, mass = case
    nodes, weights = map(torch.from_numpy, special.roots_legendre(60))
    x = torch.cartesian_prod(
        0.25 + 0.75 * nodes, torch.tensor([1.0, 2.0]).double(), 6.2 + 6 * nodes
    )
    cells = torch.cartesian_prod(0.75 * weights, torch.ones(2).double(), 6 * weights).prod(1)
    low, high = torch.tensor([-0.5, 0.5, 0.2], dtype=torch.float64), [1, math.inf, math.inf]
    expected = (cells @ mass(x)) / completions(ROWS[0], mass)[1].sum()
    assert_near(model.log_box_prob(low, high).exp(), expected)
    assert model.log_box_prob(low, high, [1.5, NAN, NAN]) == model.log_box_prob(0, 0) == -math.inf
    assert_near(model.log_box_prob(-math.inf, math.inf, ROWS).exp(), [1.0] * 4)
    assert torch.autograd.gradcheck(lambda low: model.log_box_prob(low, high), low.requires_grad_())


def test_gradients_with_missing_values(case, route):
    model, _ = case
    names, values = zip(*model.named_parameters(), strict=True)

    def log_prob(*parameters):
        return torch.func.functional_call(model, dict(zip(names, parameters, strict=True)), (ROWS,))

    assert torch.autograd.gradcheck(log_prob, values, fast_mode=True)


@pytest.mark.parametrize("rows", [ROWS, ROWS[:1], ROWS[2:3]], ids=["mixed", "none", "uniform"])
def test_samples_fall_in_boxes_as_often_as_they_should(case, rows):
    model, _ = case
    samples, log_probs = model.sample(20_000, rows, return_log_prob=True)
    assert samples.dtype == torch.float64
    assert_near(log_probs, (model.log_prob(samples) - model.log_prob(rows)).detach())
    edges = torch.tensor(
        [-math.inf, -1.51, -0.91, -0.41, 0.01, 0.41, 0.91, 1.51, math.inf]
    ).double()
    states = torch.arange(3.0).double()
    low, high = (torch.cartesian_prod(ends, states, ends) for ends in (edges[:-1], edges[1:]))
    for row, draws in zip(rows, samples.unbind(1), strict=True):
        assert (draws == row)[:, ~row.isnan()].all()
        cells = torch.bucketize(draws.contiguous(), edges[1:-1])
        cells[:, 1] = draws[:, 1]
        assert_fits(cells, model.log_box_prob(low, high, row).exp().detach().view(8, 3, 8))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_psd_model_samples_by_its_exact_cdf(dtype):
    matrix = torch.tensor([[1, -1, 0], [-1, 1, 0], [0, 0, 0.1]], dtype=dtype)
    model = t2c.Squared(t2c.PSDModel(matrix, torch.tensor([[0], [1], [500]], dtype=dtype)))

    def cdf(x):
        a, b, c, d = (stats.norm.cdf(x, mean, 0.5**0.5) for mean in (0, 1, 0.5, 500))
        overlap = 2 * math.exp(-0.25)
        return (a + b - overlap * c + 0.1 * d) / (2.1 - overlap)

    samples = model.sample(20_000)
    assert samples.dtype == dtype
    assert stats.kstest(samples[:, 0], cdf).pvalue > 1e-3


def test_a_far_box_and_a_large_mean_keep_their_digits():
    model = t2c.Monotone(t2c.Circuit(Gaussian(0, torch.tensor([1e4]), torch.tensor([0.5]))))
    assert [part.item() for part in model.moments()] == [1e4, 0.25]
    for low, high in ((1e4 + 20, math.inf), (-math.inf, 1e4 - 20)):
        assert model.log_box_prob(low, high).item() == pytest.approx(stats.norm.logsf(40))


@pytest.mark.parametrize("high", [math.inf, 1e10, 50])
def test_a_box_with_a_far_end_has_its_gradient(high):
    for mean, std in (torch.rand(30, 2).double() + 0.3).tolist():
        model = t2c.Monotone(t2c.Circuit(Gaussian(0, [mean], [std])))
        (model.log_box_prob(0, high) + model.log_box_prob(-high, high)).backward()
        slope = stats.norm.pdf(mean / std) / stats.norm.cdf(mean / std) / std
        assert_near(model.circuit.store.leaf_parameters.grad, [slope, -slope * mean / std])


def test_a_narrow_box_is_its_width_times_the_density():
    model = t2c.Squared(t2c.Circuit(Gaussian(0, [0.3], [1])))
    assert_near(model.log_box_prob(0, 1e-20), model.log_prob([0]).detach() + math.log(1e-20))


def test_observed_values_are_not_rounded_in_a_completion_s_probability():
    pair = Hadamard(Gaussian(0, torch.tensor([1000, 1000.01]), 0.01), Table(1, torch.rand(2, 2)))
    model, x = t2c.Squared(t2c.Circuit(Sum(torch.ones(1, 2), pair))), [1000.05003, NAN]
    assert_near(model.most_probable(2, x)[1].exp().sum(), 1.0, torch.float32)


def test_a_psd_model_holds_only_the_square_of_its_anchors():
    root, x = torch.randn(300, 300).double(), torch.tensor([[0, NAN, NAN], [NAN, 0, 0]])
    model = t2c.Squared(t2c.PSDModel(root @ root.T, torch.randn(300, 3).double()))
    with t2c.memory_limit(2**25):
        assert model.log_prob(x).isfinite().all()
    assert model.plan(1000, ~x.isnan()).operations < 1000 * 10 * 300**2


def test_a_continuous_variable_has_no_table():
    with pytest.raises(ValueError, match="`moments`"):
        t2c.Squared(t2c.Circuit(gaussian(0, 2))).marginal([0])
