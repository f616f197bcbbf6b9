"""The drawn densities, against formulas that share no code with the models."""

import math

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import tn2circ as t2c
from tn2circ.layers import Hadamard, Sum
from tn2circ.leaves import Gaussian, Spline, Table

AMPLITUDES = torch.arange(1.0, 25.0, dtype=torch.float64).view(2, 3, 4) * (1 - 2j) - 5
JOINT = (AMPLITUDES.abs().square() / AMPLITUDES.abs().square().sum()).numpy()
BORN = t2c.Squared(t2c.TensorTrain.from_dense(AMPLITUDES))


def normal(x, mean, std):
    return np.exp(-(((x - mean) / std) ** 2) / 2) / (std * math.sqrt(2 * math.pi))


def labelled(num_states):
    """Return the model in which a label k, variable 1, has the density N(k, 1) of variable 0."""
    leaves = Gaussian(0, range(num_states), 1.0), Table(1, torch.eye(num_states).double())
    return t2c.Monotone(t2c.Circuit(Sum([[1.0] * num_states], Hadamard(*leaves))))


def centres(image):
    left, right, bottom, top = image.get_extent()
    height, width = image.get_array().shape
    xs, ys = np.linspace(left, right, 2 * width + 1), np.linspace(bottom, top, 2 * height + 1)
    return xs[1::2], ys[1::2, None]


def test_a_discrete_marginal_is_bars(ax):
    assert t2c.plot.density(BORN, 1, ax=ax) is ax
    assert_allclose([bar.get_height() for bar in ax.patches], JOINT.sum((0, 2)))
    assert_allclose([bar.get_center()[0] for bar in ax.patches], range(3), atol=1e-12)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("variable 1", "probability")


def test_many_states_are_one_outline(ax):
    t2c.plot.density(t2c.Monotone(t2c.CP([torch.arange(101.0).double()[:, None]])), ax=ax)
    (outline,) = ax.patches
    assert_allclose(outline.get_data().values, np.arange(101) / 5050)
    assert_allclose(outline.get_data().edges, np.arange(102) - 0.5)


def test_the_first_variable_is_on_the_x_axis_and_evidence_conditions(ax):
    x = torch.tensor([1.0, 2.0, 3.0], dtype=torch.float64, requires_grad=True)
    t2c.plot.density(BORN, [2, 0], x, ax=ax)
    (image,) = ax.images
    assert_allclose(image.get_array(), JOINT[:, 2] / JOINT[:, 2].sum())
    assert image.origin == "lower" and list(image.get_extent()) == [-0.5, 3.5, -0.5, 1.5]
    assert x.tolist() == [1, 2, 3]
    t2c.plot.density(BORN, [2, 0], x, [True, False, True], ax=ax)
    assert_allclose(ax.images[1].get_array(), JOINT.sum(1))


def test_two_continuous_variables_are_an_image_with_values_at_its_pixels_centres(ax):
    p = t2c.gaussian_mixture([1.0], [[1.0, -2.0, 0.0]], [[0.5, 2.0, 1.0]])
    t2c.plot.density(p, [0, 1], limits=[(0, 2), (-5, 3)], points=9, vmax=0.5, ax=ax)
    (image,) = ax.images
    xs, ys = centres(image)
    assert_allclose([xs[0], xs[-1], ys[0, 0], ys[-1, 0]], [0, 2, -5, 3], atol=1e-12)
    assert_allclose(image.get_array(), normal(xs, 1, 0.5) * normal(ys, -2, 2))
    assert image.get_clim() == (0, 0.5) and image.colorbar.ax.get_ylabel() == "density"


@pytest.mark.parametrize("variables", [[0, 1], [1, 0]])
def test_few_states_beside_a_continuous_variable_are_curves(variables, ax):
    t2c.plot.density(labelled(3), variables, ax=ax)
    for state, line in zip(range(3), ax.lines, strict=True):
        assert_allclose(line.get_ydata(), normal(line.get_xdata(), state, 1) / 3)
    assert ax.get_xlabel() == "variable 0"
    assert ax.get_legend().get_title().get_text() == "variable 1"


def test_many_states_beside_a_continuous_variable_are_an_image(ax):
    t2c.plot.density(labelled(7), points=11, colorbar=False, ax=ax)
    xs, states = centres(image := ax.images[0])
    assert_allclose(image.get_array(), normal(xs, states, 1) / 7)
    assert states.ravel().tolist() == list(range(7)) and image.colorbar is None


def test_the_default_limits_hold_a_small_and_distant_mode(ax):
    p = t2c.gaussian_mixture([0.995, 0.005], [[1e3], [1.1e3]], [[1.0], [1.0]])
    x, y = t2c.plot.density(p, ax=ax).lines[0].get_data()
    assert 990 < x[0] < 997 and 1101 < x[-1] < 1110
    assert_allclose(y, 0.995 * normal(x, 1e3, 1) + 0.005 * normal(x, 1.1e3, 1), atol=1e-300)


def test_the_default_limits_resolve_a_narrow_peak_far_from_zero(ax):
    t2c.plot.density(t2c.gaussian_mixture([1.0], [[1e6]], [[1e-3]]), ax=ax)
    assert_allclose(np.subtract(ax.get_xlim(), 1e6), [-3.5e-3, 3.5e-3], rtol=1e-6)


def test_the_default_limits_follow_a_bounded_domain_and_the_evidence(ax):
    flat = t2c.Monotone(t2c.Circuit(Spline(0, [[1.0]] * 4, (10, 12))))
    x, y = t2c.plot.density(flat, ax=ax).lines[0].get_data()
    assert 9.7 < x[0] < 10 and 12 < x[-1] < 12.3
    assert_allclose(y, 0.5 * (abs(x - 11) < 1))
    x, y = t2c.plot.density(labelled(30), 0, [0.0, 25], ax=ax).lines[1].get_data()
    assert_allclose([x[0], x[-1]], [21.5, 28.5])
    assert_allclose(y, normal(x, 25, 1))
