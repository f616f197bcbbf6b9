"""Values, queries, gradients and samples against their exact versions.

An error may be a few roundings of the sum of the terms' sizes. So a result without any term is
exactly 0, and one in which nothing cancels has nearly all its digits, however small it is.
"""

import math

import numpy as np
import torch

from tests.properties import exact
from tests.properties.draws import RULES
from tests.properties.exact import AHEAD, BEHIND, SLOPE_TERMS, STEP, TERMS, VALUE, long
from tests.reference import assert_fits

ROUNDINGS = 200


def tolerance(world):
    return ROUNDINGS * world.eps


def assert_close(world, actual, expected, terms, what):
    errors = abs(actual - expected)
    assert actual.shape == expected.shape
    assert (errors <= tolerance(world) * terms).all(), (
        f"{what}: off by {np.max(errors / np.maximum(terms, 1e-300 * errors + (errors == 0))):.3g}"
    )


def assert_logs(world, logs, expected, terms, what, signs=1):
    """Compare values that come as logarithms, whose own rounding grows with their size."""
    logs = long(logs)
    rounding = abs(expected) * np.where(np.isfinite(logs), abs(logs), 0) / 20
    assert_close(world, signs * np.exp(logs), expected, terms + rounding, what)


def rows_of(world, rows):
    return torch.from_numpy(world.grid.x[rows][:, world.variables].astype(float))


def some_rows(world):
    return world.rng.integers(len(world.grid.x), size=world.pick(1, 3, 40, 300))


def check_values(world, twin):
    rows = some_rows(world)
    signs, logs = (part.reshape(len(rows), -1) for part in twin.circuit.slog(rows_of(world, rows)))
    values = twin.values[:, rows]
    assert_logs(world, logs, values[VALUE], values[TERMS].real, "slog", long(signs))
    if twin.has_slopes:
        check_slope(world, twin.circuit, logs.flatten(), [abs(values).reshape(5, -1)], "slog")


def check_slope(world, module, logs, ratio, what):
    """Check the gradient of logarithms of `ratio[0] / ratio[1]`, where those are well defined."""
    is_sound = np.all([part[VALUE] > 1e-3 * part[TERMS] for part in ratio], 0)
    if not is_sound.any():
        return
    ratio, factors = [part[:, is_sound] for part in ratio], world.rng.normal(size=is_sound.sum())
    slopes = [(part[AHEAD] - part[BEHIND]) / (2 * STEP * part[VALUE]) for part in ratio]
    terms = sum(part[SLOPE_TERMS] * part[TERMS] / part[VALUE] ** 2 for part in ratio)
    loss = logs[torch.from_numpy(is_sound)] @ torch.from_numpy(factors).to(logs)
    parameters, slope = list(module.parameters()), 0
    gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        step = exact.direction(long(parameter), world.at_zeros)
        slope += (long(gradient)[step != 0].conj() * step[step != 0]).real.sum()
    expected = (slopes[0] - sum(slopes[1:])) @ factors
    # The finite difference is itself right to about 1e-12, and a long chain adds up its sites'.
    slack = max(1, 1e-11 / tolerance(world)) * (10 if world.is_long else 1)
    assert_close(world, slope, expected, slack * terms @ abs(factors), f"gradient of {what}")


class Evidence:
    """Random rows, masks and soft weights, and the exact mass that each gives each grid row."""

    def __init__(self, world, model, mass):
        grid, scope, rng = world.grid, sorted(model.circuit.scope), world.rng
        count, width = world.pick(1, 2, 7), len(world.variables)
        self.world, self.mass, self.scope = world, mass, scope
        self.discrete = [k for k in scope if world.kinds[k] not in RULES]
        chances = (mass[VALUE] / mass[VALUE].sum()).astype(float)
        is_typical = rng.random(count) < 0.6
        rows = np.where(
            is_typical,
            rng.choice(len(chances), count, p=chances / chances.sum()),
            rng.integers(len(chances), size=count),
        )
        self.states, self.x = grid.states[rows], rows_of(world, rows)
        style = world.pick("rows", "rows", "columns", "ends", "all", "none")
        self.observed = {
            "rows": rng.random((count, width)) < rng.random(),
            "columns": rng.random(width) < 0.5,
            "ends": (np.arange(width) < rng.integers(width + 1)) ^ world.chance(0.5),
            "all": True,
            "none": False,
        }[style] & np.ones((count, width), bool)
        self.weights = None
        if self.discrete and world.chance(0.3):
            shape = (count, width, max(world.kinds[k] for k in self.discrete))
            spread = 0 if world.scales == "none" else 20
            self.weights = (0.1 + rng.random(shape)) * 2.0 ** rng.integers(-spread, 1, shape)
            self.weights[rng.random(shape) < 0.3 / width] = 0
        self.arguments = {"x": self.x, "observed": self.observed, "weights": self.weights}
        world.steps.append(f"{count} rows, {style}, {'hard' if self.weights is None else 'soft'}")

    def cells(self, observed):
        """Return (version, row, grid row)."""
        grid, factors = self.world.grid, 1
        for k, states in enumerate(grid.states.T):
            if k not in self.scope:
                factors = factors * (states == 0)
                continue
            is_same = states == self.states[:, k, None]
            factors = factors * np.where(observed[:, k, None], is_same, grid.measures[k][states])
            if self.weights is not None and k in self.discrete:
                factors = factors * self.weights[:, k, states]
        return self.mass[:, None] * factors

    def select(self, rows):
        return {k: v if v is None else v[rows] for k, v in self.arguments.items()}


def quotient(a, b):
    """Return a ratio of exact masses, and the size of its terms and of their logs' rounding."""
    ratio = a[VALUE] / b[VALUE]
    rest = b[TERMS] / b[VALUE] + abs(np.log(b[VALUE])) / 50
    return ratio, a[TERMS] / b[VALUE] + abs(ratio) * rest


def is_sound(world, mass):
    return mass[VALUE] > 100 * tolerance(world) * mass[TERMS]


def check_model(world, model, mass, has_slopes):
    """Check every query of a model whose exact mass is (version, row)."""
    scope = model.circuit.scope
    total = world.grid.integrate(mass, scope)[:, :1]
    assert_logs(world, model.log_partition()[None], total[VALUE], total[TERMS], "Z")
    if not scope or not is_sound(world, total).all():
        return
    evidence = Evidence(world, model, mass)
    cells = evidence.cells(evidence.observed)
    masses, total = cells.sum(2), total.repeat(cells.shape[1], 1)
    logs = model.log_evidence(**evidence.arguments)
    assert_logs(world, logs, *quotient(masses, total), "log_evidence")
    if has_slopes:
        check_slope(world, model, logs, [masses, total], "log_evidence")

    given = evidence.observed & (world.rng.random(evidence.observed.shape) < 0.5)
    conditions = evidence.cells(given).sum(2)
    if len(rows := is_sound(world, conditions).nonzero()[0]):
        logs = model.log_prob(**evidence.select(rows), given=given[rows])
        assert_logs(world, logs, *quotient(masses[:, rows], conditions[:, rows]), "log_prob")
    if len(rows := is_sound(world, masses).nonzero()[0]):
        for check in (check_marginals, check_samples, check_modes):
            check(world, model, evidence, rows, cells[:, rows])
    if len(rows := (masses[TERMS] == 0).nonzero()[0]):
        query = world.pick(model.marginals, model.sample, model.moments)
        try:
            query(**evidence.select(rows[:1]))
        except ValueError as error:
            assert "probability 0" in str(error)
        else:
            raise AssertionError(f"{query.__name__} took impossible evidence")


def table_of(world, cells, variables):
    """Return (..., joint state), the sums of cells by the states of some variables."""
    sizes = [world.grid.sizes[k] for k in variables]
    places = np.array([math.prod(sizes[k + 1 :]) for k in range(len(sizes))], int)
    table = np.zeros((math.prod(sizes), *cells.shape[:-1]), cells.dtype)
    np.add.at(table, world.grid.states[:, variables] @ places, np.moveaxis(cells, -1, 0))
    return np.moveaxis(table, 0, -1)


def check_marginals(world, model, evidence, rows, cells):
    arguments, masses = evidence.select(rows), cells.sum(2, keepdims=True)
    tables = long(model.marginals(**arguments))
    for k in (k for k in evidence.discrete if world.grid.sizes[k] > 1):
        expected, terms = quotient(table_of(world, cells, [k]), masses)
        floor = torch.finfo(world.dtype).tiny / world.eps * (terms > 0)
        assert_close(world, tables[:, k, : expected.shape[1]], expected, terms + floor, "marginals")
    variables = world.subset(evidence.discrete, 3)
    expected, terms = quotient(table_of(world, cells, variables), masses)
    table = long(model.marginal(variables, **arguments)).reshape(expected.shape)
    assert_close(world, table, expected, terms + 1, "marginal")
    for k in set(evidence.scope) - set(evidence.discrete):
        expected, terms = quotient((cells * world.grid.x[:, k]).sum(2), masses[..., 0])
        means = long(model.moments(**arguments)[0][:, k])
        assert_close(world, means, expected, 4 * masses[TERMS, :, 0] / masses[VALUE, :, 0], "mean")


def check_samples(world, model, evidence, rows, cells):
    rows, cells, count = rows[:2], cells[:, :2], world.num_samples
    samples = model.sample(count, **evidence.select(rows)).cpu()
    every = [k for k in evidence.discrete if world.grid.sizes[k] > 1]
    variables = world.random.sample(every, len(every))
    while math.prod(world.grid.sizes[k] for k in variables) > count / 20:
        variables.pop()
    for row, own, draws in zip(rows, cells.swapaxes(0, 1), samples.unbind(1), strict=True):
        kept = [k for k in evidence.scope if evidence.observed[row, k]]
        assert draws[:, kept].eq(evidence.x[row, kept].to(draws.dtype)).all(), "changed evidence"
        if own[TERMS].sum() * world.eps > 1e-4 * own[VALUE].sum():
            continue
        shares = abs(own[VALUE]) / own[VALUE].sum()
        if every:
            terms = table_of(world, own[TERMS], every).reshape([world.grid.sizes[k] for k in every])
            assert terms[tuple(draws[:, every].long().numpy().T)].all(), "an impossible sample"
        if variables:
            joint = torch.from_numpy(table_of(world, shares, variables).astype(float))
            joint = joint.view([world.grid.sizes[k] for k in variables])
            assert_fits(draws[:, variables].long(), joint, level=1e-8)
        for k in set(evidence.scope) - set(evidence.discrete) - set(kept):
            mean = shares @ world.grid.x[:, k]
            error = np.sqrt(shares @ (world.grid.x[:, k] - mean) ** 2 / count)
            assert abs(draws[:, k].mean().item() - mean) < 6 * error, "mean of samples"


def check_modes(world, model, evidence, rows, cells):
    if len(evidence.discrete) < len(evidence.scope) or world.is_long or world.chance(0.5):
        return
    best = model.mode(**evidence.select(rows)).cpu().numpy()
    for own, row in zip(cells.swapaxes(0, 1), best, strict=True):
        is_found = (world.grid.states[:, evidence.scope] == row[evidence.scope]).all(1)
        found = own[VALUE, is_found].sum()
        assert_logs(world, np.log(found), own[VALUE].max(), own[TERMS].max(), "mode")
