"""Samples and curves, and what all pictures promise."""

import io
import math
import sys

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import tn2circ as t2c
from tests.plot.test_densities import BORN, JOINT, labelled
from tn2circ import plot

RUN = t2c.History([3.0, 2.0, 1.0], [3.5, 2.5, 2.75], [0.1, 0.3, 0.4], 9, 2, 2.5, "epochs")
TEXT = r"_from $5 to $6 \nonsense{ 100%"


def test_images_fill_a_grid_row_by_row(ax):
    x = torch.arange(30.0).view(5, 6).requires_grad_()
    assert plot.samples(x, (2, 3), columns=3, ax=ax) is ax
    a, b, c, d, e = np.arange(30).reshape(5, 2, 3)
    gap = np.zeros((2, 1))
    grid = np.block([[a, gap, b, gap, c], [np.zeros((1, 11))], [d, gap, e, gap, 0 * e]])
    assert_array_equal(ax.images[0].get_array(), grid)
    assert ax.images[0].get_clim() == (0, 29) and len(ax.collections[0].get_paths()) == 5


def test_batch_axes_are_the_grid_and_missing_values_stand_out(ax):
    x = np.array([[[1, 0, 0, math.nan]], [[0, 0, 1, 1]]])
    image = plot.samples(x, labels=["given", "drawn"], ax=ax).images[0]
    assert image.get_array().tolist() == [[1, 0], [0, None], [0, 0], [0, 0], [1, 1]]
    (black, white), (_, missing) = image.to_rgba(image.get_array())[:2]
    assert black.tolist() == [0, 0, 0, 1] and white.tolist() == [1] * 4 and missing[2] > missing[0]
    assert ax.get_yticks().tolist() == [0.5, 3.5]


def test_rows_that_are_no_square_are_lines_and_colours_are_scaled(ax):
    x = torch.rand(4, 6) < 0.5
    assert_array_equal(plot.samples(x, ax=ax).images[0].get_array(), x.numpy())
    image = plot.samples([[0, 51, 255, 102, 0, 0]], (1, 2, 3), ax=ax).images[1]
    assert_allclose(image.get_array(), [[[0, 0.2, 1], [0.4, 0, 0]]])


def test_ranks_are_those_of_the_chain(ax):
    train = t2c.TensorTrain.random([4] * 4, [2, 5, 3])
    purified = t2c.PurifiedTrain([torch.rand(1, 2, 3, 4), torch.rand(4, 2, 3, 1)])
    ring = t2c.TensorRing([torch.rand(2, 2, 3), torch.rand(3, 2, 2)])
    for source in (train, t2c.Squared(train), t2c.Squared(purified), ring):
        assert plot.ranks(source, ax=ax) is ax
    assert [list(line.get_ydata()) for line in ax.lines] == [[2, 5, 3], [2, 5, 3], [4], [3, 2]]
    assert list(ax.lines[0].get_xdata()) == [1, 2, 3] and ax.get_ylim()[0] == 0


def test_entanglement_is_in_nats_at_each_cut(ax):
    pair = torch.tensor([[0.6, 0], [0, 0.8]], dtype=torch.float64)
    state = t2c.Squared(t2c.TensorTrain.from_dense(pair[..., None] * torch.ones(3)))
    assert plot.entanglement(state, ax=ax) is plot.entanglement(state, alpha=2, ax=ax) is ax
    expected = -0.36 * math.log(0.36) - 0.64 * math.log(0.64), -math.log(0.36**2 + 0.64**2)
    for line, entropy in zip(ax.lines, expected, strict=True):
        assert_allclose(line.get_xydata(), [[1, entropy], [2, 0]], atol=1e-12)


@pytest.mark.parametrize(("by", "places"), [("epoch", [1, 2, 3]), ("seconds", RUN.seconds)])
def test_a_history_has_both_losses_and_its_best_epoch(by, places, ax):
    train, valid, best = plot.history(RUN, by=by, ax=ax).lines
    assert_array_equal(train.get_data(), [places, RUN.train])
    assert_array_equal(valid.get_data(), [places, RUN.valid])
    assert best.get_xydata().tolist() == [[places[1], 2.5]]


def test_a_real_run_without_valid_rows_is_one_curve(ax):
    run = t2c.fit(t2c.Squared(t2c.TensorTrain.random([2, 2], 2)), [[0, 1]], epochs=3)
    (line,) = plot.history(run, color="red", ax=ax).lines
    assert list(line.get_ydata()) == run.train and line.get_color() == "red"


@pytest.mark.parametrize(
    ("draw", "count"),
    [
        (lambda ax: plot.density(BORN, 0, names=TEXT, label=TEXT, ax=ax), 2),
        (lambda ax: plot.density(BORN, [0, 1], names=[TEXT] * 2, ax=ax), 2),
        (lambda ax: plot.density(labelled(2), names=[TEXT] * 2, label=TEXT, ax=ax), 4),
        (lambda ax: plot.samples([[0, 1, 1, 0]], labels=[TEXT], ax=ax), 1),
        (lambda ax: plot.entanglement(BORN, label=TEXT, ax=plot.ranks(BORN, label=TEXT, ax=ax)), 2),
        (lambda ax: plot.history(RUN, label=TEXT, ax=ax), 2),
    ],
)
def test_users_text_is_printed_as_it_is(draw, count, ax):
    import matplotlib

    with matplotlib.rc_context({"svg.fonttype": "none"}):
        draw(ax).figure.savefig(file := io.StringIO(), format="svg")
    assert file.getvalue().count(f">{TEXT}") == count


def test_a_formula_that_the_user_drew_stays_one(ax):
    ax.plot([0, 1], label=r"$\log 2$")
    formula, ours = plot.ranks(BORN, label=TEXT, ax=ax).get_legend().get_texts()
    assert formula.get_parse_math() and not ours.get_parse_math()


def test_each_picture_makes_its_own_figure_and_changes_no_setting(pyplot):
    settings, seed = dict(pyplot.rcParams), torch.get_rng_state()
    axes = [draw(BORN) for draw in (plot.circuit, plot.ranks, plot.entanglement)]
    axes += [plot.density(labelled(2)), plot.samples(torch.eye(4)), plot.history(RUN)]
    assert [ax.figure.number for ax in axes] == pyplot.get_fignums()
    assert dict(pyplot.rcParams) == settings and torch.get_rng_state().equal(seed)


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: plot.circuit([1, 2]), "Cannot convert a list"),
        (lambda: plot.circuit(BORN, ax=np.empty(2, object)), "not one matplotlib Axes"),
        (lambda: plot.density(BORN.circuit), "Wrap a network or circuit"),
        (lambda: plot.density(BORN), "one or two variables, not 3"),
        (lambda: plot.density(BORN, 3), "Variable 3 is not in the circuit"),
        (lambda: plot.density(BORN, 0, [[0, 0, 0]] * 2), "has 2 rows"),
        (lambda: plot.density(BORN, 0, names=["a", "b"]), "names has 2 entries"),
        (lambda: plot.density(BORN, 0, limits=(0, 1)), "for continuous variables"),
        (lambda: plot.density(labelled(2), limits=(1, 0)), "low < high"),
        (lambda: plot.density(labelled(2), limits=(0, math.inf)), "finite"),
        (lambda: plot.density(labelled(2), limits=[(0, 1)] * 2), r"continuous variables \[0\]"),
        (lambda: plot.density(labelled(2), points=1), "points must be at least 2"),
        (lambda: plot.density(labelled(2), points=10**10), "Use fewer `points`"),
        (lambda: plot.density(t2c.Squared(t2c.CP([[[1], [0]]] * 2)), 0, [0, 1]), "probability 0"),
        (lambda: plot.samples(BORN), "must hold numbers"),
        (lambda: plot.samples(torch.ones(0, 4)), "none of them empty"),
        (lambda: plot.samples([[1j]]), "variables are real"),
        (lambda: plot.samples(torch.ones(2, 6), (2, 2)), "each sample has 6 variables"),
        (lambda: plot.samples(torch.ones(2, 6), columns=2), "`columns` is for images"),
        (lambda: plot.samples(torch.ones(2, 4), labels=["a", "b"]), "labels has 2 entries"),
        (lambda: plot.ranks(t2c.TensorTrain.random([2], 1)), "one site"),
        (lambda: plot.entanglement(labelled(2)), "no amplitudes"),
        (lambda: plot.history([1.0, 0.5]), "what `fit` returns"),
        (lambda: plot.history(RUN, by="step"), "by is 'step'"),
        (lambda: plot.history(t2c.History()), "before its first epoch"),
    ],
)
def test_bad_input_is_refused_before_a_figure_opens(draw, message, pyplot):
    with pytest.raises((ValueError, TypeError), match=message):
        draw()
    assert not pyplot.get_fignums()


def test_without_matplotlib_a_picture_names_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match="`pip install matplotlib`"):
        plot.history(RUN)


def test_models_and_rows_may_be_on_a_gpu(gpu, ax):
    born = t2c.Squared(t2c.to_tensor_train(BORN)).to(gpu)
    x = torch.tensor([0.0, 1.0], device=gpu, requires_grad=True)
    plot.density(labelled(3).to(gpu), 0, x, ax=plot.entanglement(born, ax=plot.ranks(born, ax=ax)))
    plot.samples(x, ax=plot.density(born, [0, 1], ax=plot.circuit(born, ax=ax)))
    plot.density(labelled(3), 0, [0, 1], ax=plot.entanglement(BORN, ax=plot.ranks(BORN, ax=ax)))
    for there, here in zip(ax.lines[:3], ax.lines[3:], strict=True):
        assert_allclose(there.get_xydata(), here.get_xydata(), atol=1e-12)
    assert_allclose(ax.images[0].get_array(), JOINT.sum(2).T)
    assert ax.images[1].get_array().tolist() == [[0, 1]]
