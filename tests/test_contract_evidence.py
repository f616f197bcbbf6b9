"""Every query under evidence, on every kind of model, against dense enumeration."""

import math

import pytest
import torch
from torch.func import functional_call

from tests.cases import MODELS, build_model, models
from tests.reference import all_rows, assert_fits, assert_near, has_right_gradients
from tn2circ.models import masses

double_models = pytest.mark.parametrize(
    ("kind", "name", "dtype"), [m for m in MODELS if m.values[2].to_real() == torch.float64]
)
some_routes = pytest.mark.parametrize("route", ["plan", "kernels"], indirect=True)


@pytest.fixture(autouse=True)
def own_patterns(request, monkeypatch):
    """Give a batch the plan of its own pattern, however small, on every route but one."""
    if request.node.callspec.params.get("route") != "short":
        monkeypatch.setattr(masses, "_PLANNING_WORK", 0)


def likely_rows(mass, count):
    return all_rows(mass.shape)[torch.multinomial(mass.flatten(), count, replacement=True)]


def masks(count, n):
    """Return a mask per row, and three for all rows: a prefix, a suffix and every other."""
    columns = torch.arange(n).expand(count, n)
    return [torch.rand(count, n) < 0.5, columns < n // 2, columns >= n // 2, columns % 2 == 1]


def soft(count, mass, dtype):
    return torch.rand(count, mass.ndim, max(mass.shape), dtype=dtype.to_real()) + 0.1


def restricted(model, mass, x, observed, weights=None):
    """Return the mass times each row's evidence, as (row, *states)."""
    tables = mass.expand(len(x), *mass.shape)
    for k in model.circuit.scope:
        factor = (x[:, k, None] == torch.arange(mass.shape[k])) | ~observed[:, k, None]
        factor = factor if weights is None else factor * weights[:, k, : mass.shape[k]].double()
        tables = tables * factor.view(len(x), *[-1 if j == k else 1 for j in range(mass.ndim)])
    return tables


def total(tables):
    return tables.flatten(1).sum(1)


def normalised(tables):
    return tables / total(tables).view(-1, *[1] * (tables.ndim - 1))


def marginal_of(tables, variables):
    return torch.einsum(tables, range(tables.ndim), [0, *(k + 1 for k in variables)])


@models
def test_marginal_and_conditional_likelihoods(kind, name, dtype, route, device):
    model, mass = build_model(kind, name, dtype, device)
    x = likely_rows(mass, 9)
    for observed in masks(*x.shape):
        given, weights = observed & (torch.rand(x.shape) < 0.5), soft(9, mass, dtype)
        joint = total(restricted(model, mass, x, observed))
        log_probs = model.log_prob(x.where(observed, 99), observed)
        assert log_probs.dtype == dtype.to_real()
        assert_near(log_probs.exp(), joint / mass.sum(), dtype)
        assert torch.equal(model.log_prob(x.double().where(observed, math.nan)), log_probs)
        expected = joint / total(restricted(model, mass, x, given))
        assert_near(model.log_prob(x, observed, given=given).exp(), expected, dtype)

        joint = total(restricted(model, mass, x, observed, weights))
        assert_near(
            model.log_evidence(x, observed, weights=weights).exp(), joint / mass.sum(), dtype
        )
        expected = joint / total(restricted(model, mass, x, given, weights))
        assert_near(
            model.log_prob(x, observed, given=given, weights=weights).exp(), expected, dtype
        )


@models
def test_tables_and_posteriors(kind, name, dtype, route, device):
    model, mass = build_model(kind, name, dtype, device)
    x, scope = likely_rows(mass, 4), sorted(model.circuit.scope)
    asked = scope[::-1][:2]
    assert_near(model.marginal(asked), marginal_of(normalised(mass[None]), asked)[0], dtype)
    for observed, weights in zip(
        masks(*x.shape), [None, None, None, soft(4, mass, dtype)], strict=True
    ):
        tables = normalised(restricted(model, mass, x, observed, weights))
        assert_near(
            model.marginal(asked, x, observed, weights=weights), marginal_of(tables, asked), dtype
        )
        expected = torch.zeros(4, mass.ndim, max(mass.shape), dtype=torch.float64)
        for k in scope:
            expected[:, k, : mass.shape[k]] = marginal_of(tables, [k])
        assert_near(model.marginals(x, observed, weights=weights), expected, dtype)
        states = torch.arange(max(mass.shape)).double()
        means, variances = model.moments(x, observed, weights=weights)
        assert_near(1 + means, 1 + expected @ states, dtype)
        assert_near(1 + variances + means**2, 1 + expected @ states**2, dtype)


@models
@some_routes
def test_conditional_samples(kind, name, dtype, route, device):
    model, mass = build_model(kind, name, dtype, device)
    x = likely_rows(mass, 2)
    per_row, *uniform = masks(*x.shape)
    for observed, weights in [
        (per_row, soft(2, mass, dtype)),
        *((m, None) for m in (per_row, *uniform)),
    ]:
        tables = normalised(restricted(model, mass, x, observed, weights))
        samples, log_probs = model.sample(3000, x, observed, weights=weights, return_log_prob=True)
        assert samples.shape == (3000, *x.shape) and samples.dtype == torch.int64
        for row, table in enumerate(tables):
            assert_fits(samples[:, row], table, level=1e-6)
            assert_near(log_probs[:, row].exp(), table[tuple(samples[:, row].cpu().T)], dtype)


@double_models
@some_routes
def test_modes(kind, name, dtype, route, device):
    model, mass = build_model(kind, name, dtype, device)
    x = likely_rows(mass, 3)
    observed, weights = torch.rand(x.shape) < 0.3, soft(3, mass, dtype)
    observed[:, max(model.circuit.scope, key=mass.shape.__getitem__)] = False
    tables = normalised(restricted(model, mass, x, observed, weights))
    best = tables.flatten(1).topk(2).values
    rows, log_probs = model.most_probable(2, x, observed, weights=weights)
    assert_near(log_probs.exp(), best)
    assert (rows[:, 0] != rows[:, 1]).any(1).all()
    assert_near(tables[(torch.arange(3)[:, None], *rows.cpu().unbind(2))], best)
    modes = model.mode(x, observed, weights=weights)
    assert rows.device == modes.device == device
    assert_near(tables[(torch.arange(3), *modes.cpu().T)], best[:, 0])
    assert_near(mass[tuple(model.mode().cpu())], mass.max())


@double_models
@some_routes
def test_boxes(kind, name, dtype, route, device):
    model, mass = build_model(kind, name, dtype, device)
    x, low, high = likely_rows(mass, 4), torch.rand(4, mass.ndim) - 0.7, torch.rand(mass.ndim) + 0.5
    observed, states = masks(*x.shape)[0], torch.arange(max(mass.shape))
    inside = (low[..., None] <= states) & (states <= high[:, None])
    expected = total(restricted(model, mass, x, observed, inside)) / total(
        restricted(model, mass, x, observed)
    )
    assert_near(1 + model.log_box_prob(low, high, x, observed).exp(), 1 + expected)


@double_models
def test_gradients_under_evidence(kind, name, dtype, route, device):
    model, mass = build_model(kind, name, dtype, device)
    x, weights = likely_rows(mass, 4), soft(4, mass, dtype).requires_grad_()
    per_row, prefix, suffix, _ = masks(*x.shape)
    names, values = zip(*model.named_parameters(), strict=True)

    def losses(weights, *parameters):
        calls = [
            (per_row, {"given": per_row & prefix}),
            (suffix, {}),
            (per_row, {"weights": weights}),
        ]
        state = dict(zip(names, parameters, strict=True))
        return torch.cat([functional_call(model, state, (x, m), options) for m, options in calls])

    assert has_right_gradients(losses, (weights, *values), atol=1e-7)
